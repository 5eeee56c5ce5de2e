"""A row sum in 32 strided lanes, which are added up at the end."""

import torch.nn.functional as F

import fuzzkern as fk


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (0, 32), "N": (0, 4096)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def sum_blocked(x):
    padded = F.pad(x.float(), (0, 32 - x.shape[-1] % 32))
    return padded.unflatten(-1, (padded.shape[-1] // 32, 32)).sum(-2).sum(-1).to(x.dtype)
