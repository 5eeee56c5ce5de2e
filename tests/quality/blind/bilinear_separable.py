"""Bilinear upsampling, one axis and one phase at a time instead of from four corners."""

import torch

import fuzzkern as fk


def taps(size, factor, x):
    """Each output's two source indices along one axis, with their weights."""
    position = (torch.arange(size * factor, device=x.device) + 0.5) / factor - 0.5
    below = position.floor()
    share = (position - below).to(x.dtype)
    return [(below.long().clamp(min=0), 1 - share), ((below.long() + 1).clamp(max=size - 1), share)]


def reference(x, factor):
    return sum(
        x[:, rows][:, :, cols] * (row_weight[:, None] * col_weight)
        for rows, row_weight in taps(x.shape[1], factor, x)
        for cols, col_weight in taps(x.shape[2], factor, x)
    )


def stretch(x, factor):
    left = torch.cat([x[..., :1], x[..., :-1]], -1)
    right = torch.cat([x[..., 1:], x[..., -1:]], -1)
    offsets = [(phase + 0.5) / factor - 0.5 for phase in range(factor)]
    phases = [(1 - abs(t)) * x + abs(t) * (left if t < 0 else right) for t in offsets]
    return torch.stack(phases, -1).flatten(-2)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("C H W"), "factor": fk.choice(2, 4)},
    dims={"C": (1, 4), "H": (1, 32), "W": (1, 32)},
    grad=["x"],
    nominal={"C": 2, "H": 8, "W": 8},
)
def bilinear_separable(x, factor):
    return stretch(stretch(x.float().mT, factor).mT, factor).to(x.dtype)
