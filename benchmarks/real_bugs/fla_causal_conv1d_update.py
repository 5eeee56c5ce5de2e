"""One decoding step of flash-linear-attention's causal convolution, which shifts its cache."""

import torch
import torch.nn.functional as F
from fla.modules.convolution import causal_conv1d_update
from torch import Tensor

import fuzzkern as fk


def reference(
    x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    window = torch.cat([cache[..., 1:], x[..., None]], -1)
    y = (window * weight).sum(-1)
    y = y if bias is None else y + bias
    return F.silu(y) if activation else y, window


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("B D"),
        "cache": fk.tensor("B D W"),
        "weight": fk.tensor("D W"),
        "bias": fk.tensor("D", optional=True),
        "activation": fk.choice(None, "silu"),
    },
    # A step has one token for each sequence, so B has the range of a count of tokens.
    dims={"B": (1, 2**20), "D": (1, 2**14), "W": (2, 8)},
    nominal={"B": 2, "D": 16, "W": 4},
    inplace=["cache"],
)
def fla_causal_conv1d_update(
    x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's causal_conv1d_update."""
    return causal_conv1d_update(x, cache, weight=weight, bias=bias, activation=activation)
