"""Row maximum and its index, where the first of equal values, or the first NaN, wins."""

import torch

import fuzzkern as fk


def reference(x):
    values, indices = x.max(-1)
    return values, indices


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 2048)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def max_first_of_ties(x):
    n = x.shape[-1]
    wins = (x == x.amax(-1, keepdim=True)) | x.isnan()
    indices = torch.where(wins, torch.arange(n, device=x.device), n).amin(-1)
    return x.gather(-1, indices[:, None]).squeeze(-1), indices
