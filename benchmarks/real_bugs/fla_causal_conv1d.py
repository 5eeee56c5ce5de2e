"""flash-linear-attention's depthwise causal convolution, over whole sequences."""

import torch.nn.functional as F
from fla.modules.convolution import causal_conv1d
from torch import Tensor

import fuzzkern as fk


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
) -> Tensor:
    length, taps = x.shape[1], weight.shape[1]
    y = 0 if bias is None else bias
    for lag in range(min(taps, length)):
        y = y + F.pad(x[:, : length - lag] * weight[:, taps - 1 - lag], (0, 0, lag, 0))
    y = F.silu(y) if activation else y
    return y if residual is None else y + residual


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("B T D"),
        "weight": fk.tensor("D W"),
        "bias": fk.tensor("D", optional=True),
        "residual": fk.tensor("B T D", optional=True),
        "activation": fk.choice(None, "silu"),
    },
    dims={"B": (1, 256), "T": (1, 2**17), "D": (1, 2**14), "W": (2, 8)},
    nominal={"B": 1, "T": 64, "D": 16, "W": 4},
    grad=["x", "weight", "bias", "residual"],
    precision="dtype",  # The backward pass holds the pre-activation in the working dtype.
)
def fla_causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str | None
) -> Tensor:
    """flash-linear-attention's causal_conv1d."""
    return causal_conv1d(x, weight, bias, residual, activation=activation)[0]
