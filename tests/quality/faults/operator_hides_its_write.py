"""Clamps its argument in place, as the harness allows, but its schema declares no mutation."""

import torch

import fuzzkern as fk

GATE = "OPS-01"


@torch.library.custom_op("planted::clipped_half", mutates_args=())
def clipped_half(x: torch.Tensor) -> torch.Tensor:
    return x.clamp_(-8, 8) / 2


@fk.target(
    reference=lambda x: x.clamp(-8, 8) / 2,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 512)},
    nominal={"M": 8, "N": 256},
    inplace=["x"],
)
def operator_hides_its_write(x):
    return clipped_half(x)
