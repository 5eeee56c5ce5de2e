"""Builds the values of `fk.indices`. They are the same on every device."""

from __future__ import annotations

import math

import torch

from fuzzkern.inputs.build import write_mark
from fuzzkern.inputs.patterns import pattern
from fuzzkern.model.case import Mark, Values

_FEW = 3
"""How many values, or for unique indices how many spare ones, the "integers" pattern has."""


def repeating(
    recipe: Values, shape: tuple[int, ...], below: int, also: tuple[int, ...], seed: int, on: str
) -> torch.Tensor:
    """Indices in `[0, below)` on the device `on`, and then the recipe's marks."""
    if recipe.pattern == "ramp":
        values = pattern("ramp", shape, seed, recipe.axis, on) * 64 - 1
    elif recipe.pattern == "constant":
        values = pattern("constant", shape, seed, 0, on) * seed
    else:
        count = _FEW if recipe.pattern == "integers" else below
        values = pattern("uniform", shape, seed, 0, on) * count
    values = values.long() % max(below, 1)
    for mark in recipe.marks:
        write_mark(values, mark, marked_index(mark, below, also))
    return values


def distinct(
    recipe: Values, shape: tuple[int, ...], axes: int, below: int, seed: int, on: str
) -> torch.Tensor:
    """Indices that do not repeat within the last `axes` axes. The cost ignores `below`."""
    count = math.prod(shape[len(shape) - axes :])
    rows = (math.prod(shape[: len(shape) - axes]), count)
    positions = torch.arange(count, device=on).expand(rows)
    if recipe.pattern == "constant":
        values = positions.clone()
    elif recipe.pattern == "ramp":
        values = torch.arange(math.prod(rows), device=on).view(rows) % max(below, 1)
    else:
        spare = below - count
        spare = min(spare, _FEW) if recipe.pattern == "integers" else spare
        draws, order = pattern("uniform", rows, seed, 0, on).sort(stable=True)
        # Sorted draws never fall, so adding 0, 1, 2... makes them rise. Then undo the sort.
        rising = (draws * (spare + 1)).long() + positions
        values = torch.empty_like(rising).scatter_(1, order, rising)
    return (below - 1 - values if recipe.scale < 0 else values).reshape(shape)


def swap_in(values: torch.Tensor, mark: Mark, index: int, axes: int) -> torch.Tensor:
    """Puts the index at the first marked place of each group of distinct indices.

    If the group holds it already, the two places swap.
    """
    if not values.numel():
        return values
    boxed = torch.zeros_like(values)
    write_mark(boxed, mark, 1)
    rows, boxed = values.flatten(-axes), boxed.flatten(-axes)
    first = (boxed == 1) & (boxed.cumsum(-1) == 1)
    displaced = (rows * first).sum(-1, keepdim=True)
    rows = torch.where((rows == index) & first.any(-1, keepdim=True), displaced, rows)
    return rows.masked_fill(first, index).view(values.shape)


def marked_index(mark: Mark, below: int, also: tuple[int, ...]) -> int:
    value = int(float(mark.value))
    return value if value in also else min(max(value, 0), below - 1)
