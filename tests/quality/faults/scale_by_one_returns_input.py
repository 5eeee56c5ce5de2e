"""Skips the work for a factor of one, and returns the input itself."""

import fuzzkern as fk

GATE = "ORD-02"


def reference(x, factor):
    return x * factor


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "factor": fk.choice(0.125, 0.5, 1.0, 2.0)},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def scale_by_one_returns_input(x, factor):
    return x if factor == 1 else (x.float() * factor).to(x.dtype)
