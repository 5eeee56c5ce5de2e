"""Takes the variance as E[x^2] - E[x]^2, which cancels when the mean is large."""

import fuzzkern as fk

GATE = "ORD-03"


def reference(x):
    return (x - x.mean(-1, keepdim=True)).square().mean(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N", range=(-1e4, 1e4))},
    dims={"M": (1, 64), "N": (1, 2048)},
    nominal={"M": 8, "N": 256},
)
def variance_one_pass(x):
    wide = x.float()
    return (wide.square().mean(-1) - wide.mean(-1).square()).to(x.dtype)
