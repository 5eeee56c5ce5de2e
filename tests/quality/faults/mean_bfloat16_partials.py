"""Splits long rows, and passes the partial results through a bfloat16 workspace."""

import torch

import fuzzkern as fk

GATE = "ORD-01"
SPLIT = 1024


def reference(x):
    return x.sum(-1) / x.shape[-1]


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 8192)},
    nominal={"M": 4, "N": 4096},
)
def mean_bfloat16_partials(x):
    n = x.shape[-1]
    parts = torch.stack([part.sum(-1) / n for part in x.float().split(SPLIT, -1)])
    if n > SPLIT:
        parts = parts.bfloat16()
    return parts.float().sum(0).to(x.dtype)
