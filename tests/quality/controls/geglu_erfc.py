"""GeGLU on a packed input, through `erfc` instead of `1 + erf`."""

import math

import torch

import fuzzkern as fk


def reference(x):
    gate, up = x.chunk(2, -1)
    return 0.5 * gate * (1 + torch.erf(gate / math.sqrt(2))) * up


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M 2*D")},
    dims={"M": (1, 16), "D": (1, 256)},
    grad=["x"],
    nominal={"M": 8, "D": 64},
)
def geglu_erfc(x):
    gate, up = x.float().chunk(2, -1)
    return (0.5 * gate * torch.erfc(gate * -math.sqrt(0.5)) * up).to(x.dtype)
