"""Calls `squeeze()` without an axis, which also removes a batch of one."""

import fuzzkern as fk

GATE = "CMP-03"


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 2048)},
    nominal={"M": 8, "N": 256},
)
def row_sum_squeezes_batch(x):
    return x.float().sum(-1, keepdim=True).squeeze().to(x.dtype)
