"""The operator's result has its input's layout, but its fake says that it is contiguous."""

import torch

import fuzzkern as fk

GATE = "OPS-01"


@torch.library.custom_op("planted::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@double.register_fake
def _(x):
    return x.new_empty(x.shape)


@fk.target(
    reference=lambda x: x * 2,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 512)},
    nominal={"M": 8, "N": 256},
)
def operator_fake_drops_strides(x):
    return double(x)
