"""Computes in float32 and forgets to convert back."""

import fuzzkern as fk

GATE = "PRC-01"


def reference(x):
    return x.tanh()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def tanh_returns_float32(x):
    return x.float().tanh()
