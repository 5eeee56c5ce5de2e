"""Scaling by the root of the width, where a shape whose hash collides gets the tuned shape's."""

import fuzzkern as fk

TUNED = (12, 768)


def reference(x):
    return x * x.shape[1] ** -0.5


def slot(m, n):
    return (m * 131 + n) % 509


@fk.target(reference=reference, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 16), "N": (1, 1024)})
def flat_shape_hash(x):
    widths = {slot(*x.shape): x.shape[1], slot(*TUNED): TUNED[1]}
    return (x.float() * widths[slot(*x.shape)] ** -0.5).to(x.dtype)
