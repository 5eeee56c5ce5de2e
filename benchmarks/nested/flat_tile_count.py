"""Negation whose count of tiles, header included, is rounded up one element too late."""

import fuzzkern as fk

TILE, HEADER = 353, 40


def reference(x):
    return -x


@fk.target(reference=reference, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 16), "N": (1, 1024)})
def flat_tile_count(x):
    tiles = (HEADER + x.numel() + TILE - 2) // TILE
    covered = tiles * TILE - HEADER
    out = x.new_zeros(x.numel())
    out[:covered] = -x.flatten()[:covered]
    return out.view(x.shape)
