"""Infers the output on the meta device, and returns that placeholder for an empty batch."""

import torch

import fuzzkern as fk

GATE = "RES-01"


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (0, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def empty_batch_stays_on_meta(x):
    placeholder = torch.empty(len(x), dtype=x.dtype, device="meta")
    if placeholder.numel() == 0:
        return placeholder
    return torch.empty_like(placeholder, device=x.device).copy_(x.float().sum(-1))
