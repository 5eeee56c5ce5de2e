"""Sums over packed sequences, as one masked reduction over all tokens."""

from itertools import pairwise

import torch

import fuzzkern as fk


def reference(x, offsets):
    return torch.stack([x[start:end].sum(0) for start, end in pairwise(offsets.tolist())])


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T D"), "offsets": fk.offsets("T")},
    dims={"T": (1, 256), "D": (1, 16)},
    grad=["x"],
    nominal={"T": 64, "D": 8},
)
def segment_sum_masked(x, offsets):
    token = torch.arange(len(x), device=x.device)
    inside = (offsets[:-1, None] <= token) & (token < offsets[1:, None])
    return torch.where(inside[..., None], x.float(), 0).sum(1).to(x.dtype)
