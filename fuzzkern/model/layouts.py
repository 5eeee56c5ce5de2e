"""Turns a layout recipe into strides, and draws layout recipes."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace

from fuzzkern.model.case import Layout

FAR = 2**31
_MAX_FAR_ROWS = 2**13
"""Each index along a far axis commits its own pages of memory."""


def strides(
    layout: Layout, shape: Sequence[int], multiple: int = 1, dense: int = 1
) -> tuple[int, ...]:
    """Strides in elements. All but the `dense` innermost are rounded up to a `multiple`."""
    sizes = list(reversed(shape))
    order = [
        axis for axis in dict.fromkeys((*layout.order, *range(len(sizes)))) if axis < len(sizes)
    ]
    far = next((a for a in order if a == layout.far and 3 <= sizes[a] <= _MAX_FAR_ROWS), None)
    found = [0] * len(sizes)
    extent = 1
    for axis in order:
        if axis != far and axis not in layout.broadcast:
            found[axis] = extent * max(_at(layout.step, axis), 1)
            dense -= 1
            # Rounded apart, or the rounding would swallow a small pad.
            parts = (max(sizes[axis], 1), _at(layout.pad, axis))
            extent = sum(rounded_up(found[axis] * n, 1 if dense > 0 else multiple) for n in parts)
    if far is not None:
        # The stride itself stays below 2^31: Triton passes a larger one as int64, which would
        # hide the overflow of stride times index.
        found[far] = rounded_up(max(extent, -(-FAR // (sizes[far] - 1) // 16) * 16), multiple)
    return tuple(reversed(found))


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def keeping_dense(layout: Layout, dense: int) -> Layout:
    """The layout without whatever would reorder, spread or repeat the last `dense` axes."""

    def outside(gaps: tuple[int, ...], first: int) -> tuple[int, ...]:
        return (0,) * first + gaps[first:] if any(gaps[first:]) else ()

    outer = [axis for axis in layout.order if axis >= dense]
    in_order = outer == list(range(dense, dense + len(outer)))
    return Layout(
        order=() if in_order else (*range(dense), *outer),
        pad=outside(layout.pad, dense - 1),
        step=outside(layout.step, dense),
        broadcast=tuple(axis for axis in layout.broadcast if axis >= dense),
        far=layout.far if (layout.far or 0) >= dense else None,
        offset=layout.offset,
    )


def _at(values: Sequence[int], axis: int) -> int:
    return values[axis] if axis < len(values) else 0


def on_axis(axis: int, value: int) -> tuple[int, ...]:
    return (0,) * axis + (value,)


def vary_layout(layout: Layout, rank: int, rng: random.Random, dense: int = 0) -> Layout:
    """The layout with one random change: of order, padding, step, broadcast, offset or far axis.

    It aims at the axes before the last `dense`. `keeping_dense` makes sure of that.
    """
    axis = dense + rng.randrange(max(rank - dense, 1))
    weights = {"order": 5, "pad": 5, "step": 3, "broadcast": 3, "offset": 4, "far": 1}
    match rng.choices(list(weights), list(weights.values()))[0]:
        case "order" if rank > dense + 1:
            order = (dense + 1,) if rng.random() < 0.5 else tuple(rng.sample(range(rank), rank))
            return replace(layout, order=order)
        case "pad" if rank > 1:
            first = max(dense - 1, 0)
            padded = first + rng.choice((0, rng.randrange(rank - 1 - first)))
            return replace(layout, pad=on_axis(padded, rng.choice((1, 1, 3, 8, 16, 64))))
        case "broadcast":
            # Every axis at once is the gradient that `sum().backward()` sends.
            return replace(layout, broadcast=rng.choice(((axis,), tuple(range(rank)))))
        case "offset":
            return replace(layout, offset=rng.choice((1, 1, 2, 3, 4, 7, 16, 64)))
        case "far":
            return replace(layout, far=rng.choice((axis, max(rank - 1, 0))))
    return replace(layout, step=on_axis(axis, rng.choice((2, 2, 3))))
