"""Layer norm whose moments are merged block by block with Welford's update."""

import torch
from _layer_norm import LayerNorm, reference

import fuzzkern as fk


def moments(x):
    mean = variance = torch.zeros_like(x[:, :1])
    count = 0
    for tile in x.split(128, -1):
        count += tile.shape[-1]
        share = tile.shape[-1] / count
        tile_mean = tile.mean(-1, keepdim=True)
        tile_variance = (tile - tile_mean).square().mean(-1, keepdim=True)
        delta = tile_mean - mean
        mean = mean + delta * share
        between = (delta * share) * (delta * (1 - share))
        variance = variance * (1 - share) + tile_variance * share + between
    return mean, variance


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N"), "b": fk.tensor("N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    grad=["x", "w", "b"],
    nominal={"M": 8, "N": 256},
)
def layer_norm_welford(x, w, b):
    return LayerNorm.apply(x.float(), w.float(), b.float(), moments).to(x.dtype)
