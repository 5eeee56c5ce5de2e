"""Reduces a large result to the shape of its tile, keeping the worst copy of each element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fuzzkern.inputs.tiles import sampled_rows, sampled_view, tile_views, write_tiles
from fuzzkern.runtime.memory import bits

_COMPARABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Relation:
    """How a result of the whole follows from the tile's. By default it is copies of that."""

    sampled: tuple[int, ...] = ()
    """The axes along which only the sampled rows hold the tile's result."""
    rest: torch.Tensor | None = None
    """The tile of all other rows: zeros, or an input as it was. If None, they are not judged."""


class Element(NamedTuple):
    """One element of a whole result."""

    at: tuple[int, ...]
    in_tile: tuple[int, ...]
    expected: float
    actual: float


def worst_copies(
    whole: torch.Tensor, want: torch.Tensor, relation: Relation, mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, Element | None]:
    """A tensor like `want` that errs as much as `whole` does anywhere, and the worst element."""
    whole, want, axes = whole.data, want.double(), relation.sampled
    rows = whole
    for axis in axes:
        sampled = sampled_rows(want.shape[axis], whole.shape[axis], whole.device)
        rows = bits(rows).index_select(axis, sampled).view(whole.dtype)
    got = _farthest(rows, want)
    judged = got if mask is None else _where(mask, got, want.to(got.dtype))
    worst, score = _worst(rows, judged, want, want)
    if worst:
        index = [*worst.at]
        for axis in axes:
            index[axis] = int(sampled_rows(want.shape[axis], whole.shape[axis], "cpu")[index[axis]])
        worst = worst._replace(at=tuple(index))
    if relation.rest is None or 0 in whole.stride():
        return got, worst
    rest = relation.rest.to(whole.dtype)
    view, box = sampled_view(bits(whole), want.shape, axes)
    front = tuple(range(len(axes)))
    view[box] = bits(write_tiles(torch.empty_like(rows), rest)).movedim(axes, front)
    others = _farthest(whole, rest.double())
    stray, stray_score = _worst(whole, others, rest.double(), want)
    view[box] = bits(rows).movedim(axes, front)
    # An error in the other rows is judged as if it had been made in the sampled one.
    errors = _distance(others, rest.double())
    spoiled = torch.where(errors.isinf(), others.double(), want + others.double() - rest.double())
    got = _where(errors > _distance(got, want), spoiled.to(got.dtype), got)
    return got, stray if stray_score > score else worst


def _farthest(whole: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """For each element of the tile, the copy in `whole` that is farthest from it."""
    last = tuple(slice(size - n, None) for n, size in zip(want.shape, whole.shape, strict=True))
    got = whole[last].clone(memory_format=torch.contiguous_format)
    if whole.shape == want.shape or not whole.numel():
        return got
    for view, part in tile_views(whole, want.shape):
        for other in _extremes(view, tuple(range(view.dim() - want.dim()))):
            is_worse = _distance(other, want[part]) > _distance(got[part], want[part])
            bits(got)[part] = bits(_where(is_worse, other, got[part]))
    return got


def _extremes(view: torch.Tensor, axes: tuple[int, ...]) -> Iterator[torch.Tensor]:
    """The least and the greatest along the axes. A NaN is both."""
    if not axes:
        yield view
        return
    forms = [view if view.dtype in _COMPARABLE else bits(view)]
    if view.element_size() == 1:  # Which is the greatest depends on the sign's meaning.
        forms.append(view.view(torch.int8))
    for form in forms:
        yield form.amin(axes).view(view.dtype)
        yield form.amax(axes).view(view.dtype)


def _distance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    got = got.double()
    agree = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)


def _where(condition: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.where(condition, bits(first), bits(second)).view(first.dtype)


def _worst(
    whole: torch.Tensor, got: torch.Tensor, want: torch.Tensor, result: torch.Tensor
) -> tuple[Element | None, float]:
    """The element of `whole` whose error is largest beside the size of `result`, and that ratio."""
    if not got.numel():
        return None, 0.0
    sizes = result.abs().nan_to_num(0, 0)
    scores = _distance(got, want) / (sizes + sizes.mean() + 1e-300)
    at = _unravelled(scores)
    firsts = [(i + size) % n for i, n, size in zip(at, want.shape, whole.shape, strict=True)]
    copies = whole[tuple(slice(i, None, n) for i, n in zip(firsts, want.shape, strict=True))]
    is_it = copies != copies if got[at].double().isnan() else bits(copies) == bits(got[at])
    copy = _unravelled(is_it.byte())
    index = tuple(i + c * n for i, c, n in zip(firsts, copy, want.shape, strict=True))
    return Element(index, at, float(want[at]), float(got[at])), float(scores[at])


def _unravelled(scores: torch.Tensor) -> tuple[int, ...]:
    """The index of the largest."""
    flat, index = int(scores.argmax()), []
    for size in reversed(scores.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))
