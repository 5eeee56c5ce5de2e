"""The sizes of a list's items in the dims in which they differ.

Of the lists that name a dim as ragged, the first holds the sizes in its recipe, and the others
read them there. No size passes the case's own, so the case's dims bound its cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fuzzkern.inputs.base import BuildContext, DrawContext
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.model.case import Case
from fuzzkern.model.shapes import Dim, Dims

Sizes = tuple[tuple[str, tuple[int, ...]], ...]
"""For each dim, its items' sizes, which repeat in a longer list."""
Holder = tuple[str, str | None, int, tuple[int, ...]]
"""A dim; the list that holds its sizes, or None for this one; and its `low` and `allowed`."""
_MOST_SIZES = 64
_NEAR = 256
"""How far from an item's size to look for one that `where` accepts."""


def _up_to_case(holder: Holder, dims: Dims) -> Dim:
    dim, _, low, allowed = holder
    return Dim(low, dims[dim], tuple(size for size in allowed if size <= dims[dim]))


def dims_of(at: int, holders: Sequence[Holder], sizes: Sizes, case: Case) -> dict[str, int]:
    """The ragged dims of the item at this position."""
    found = {}
    for holder in holders:
        dim, other = holder[:2]
        if listed := dict(sizes if other is None else case.extras[other][2]).get(dim):
            found[dim] = _up_to_case(holder, case.dims).nearest(listed[at % len(listed)])
    return found


def admitted(wanted: Dims, holders: Sequence[Holder], context: BuildContext) -> Dims:
    """The dims nearest to an item's that the harness accepts. The case's own always are."""
    dims = dict(context.case.dims)
    for dim in sorted(holder[0] for holder in holders):  # In one order, so that lists agree.
        near = range(wanted[dim], min(wanted[dim] + _NEAR, dims[dim]))
        dims[dim] = next((size for size in near if context.admits(dims | {dim: size})), dims[dim])
    return dims


def drawn(holders: Sequence[Holder], length: int, context: DrawContext) -> Sizes:
    """New sizes for the dims that this list holds. One item has the case's size."""
    rng, dims, found = context.rng, context.case.dims, []
    for holder in holders:
        if holder[1] is None and length > 1:
            bounds, sizes = _up_to_case(holder, dims), [dims[holder[0]]]
            for _ in range(min(length, _MOST_SIZES) - 1):
                sizes.append(draw_size(bounds, sizes, context.integers, rng))
            rng.shuffle(sizes)
            found.append((holder[0], tuple(sizes)))
    return tuple(found)


def count(sizes: Sizes) -> int:
    return max((len(listed) for _, listed in sizes), default=0)


def without(sizes: Sizes, at: int) -> Sizes:
    return tuple((dim, listed[:at] + listed[at + 1 :] or listed) for dim, listed in sizes)


def smaller(sizes: Sizes) -> Iterator[Sizes]:
    """The sizes with one of them smaller, boldest first."""
    for position, (dim, listed) in enumerate(sizes):
        for at, size in enumerate(listed):
            gaps = (size - 1, *(size >> shift for shift in range(1, size.bit_length())))
            for gap in dict.fromkeys(gap for gap in gaps if gap > 0):
                changed = (dim, (*listed[:at], size - gap, *listed[at + 1 :]))
                yield (*sizes[:position], changed, *sizes[position + 1 :])


def is_valid(sizes: Any) -> bool:
    """Whether this value, which may come from any JSON, is `Sizes`."""

    def is_entry(entry: Any) -> bool:
        match entry:
            case (str(), (*listed,)):
                return all(type(size) is int and size >= 0 for size in listed)
        return False

    return isinstance(sizes, tuple) and all(map(is_entry, sizes))
