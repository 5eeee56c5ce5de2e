"""Divides a row of zeros by its norm. The reference makes the same NaN, so only `ensures` tells."""

import fuzzkern as fk

GATE = "PRP-01"


def reference(x):
    return x / x.abs().amax(-1, keepdim=True)


@fk.target(
    reference=reference,
    ensures=lambda out: out.isfinite(),
    inputs={"x": fk.tensor("M N", range=(-100, 100))},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def normalise_zero_row(x):
    return (x.float() / x.float().abs().amax(-1, keepdim=True)).to(x.dtype)
