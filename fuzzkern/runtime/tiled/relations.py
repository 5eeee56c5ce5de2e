"""Learns how a reference's results on a tile give its results on the whole, by running it on both.

The whole is too large for that, so smaller ones are tried: a few copies of the case's own tile,
and as many as are cheap of one with ordinary values and small other dims.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuzzkern.harness.target import Target
from fuzzkern.inputs.tiles import sampled_rows
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.case import Case, Recipe
from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import TooCostly, Unrunnable
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.reference.dispatch import is_machine_error
from fuzzkern.runtime.reference.expected import Expected, run_reference
from fuzzkern.runtime.tiled.call import tile_call, whole_call
from fuzzkern.runtime.tiled.operand import TiledOperand
from fuzzkern.runtime.tiled.results import Relation, worst_copies

_TOLERANCE = 2.0**-36
"""Of a result's largest element. It allows for float64 sums in another order."""
_GROWTH = 4
_MOST_ELEMENTS, _MOST_COST = 2**19, 4e4
"""Once a test has this many elements, or costs this many microseconds, no longer one is made."""
_COST_LIMIT = 3e6
_SMALL_DIM = 4
_MOST_KEPT = 256
_TESTED: weakref.WeakKeyDictionary[Target, dict[Any, set[Any]]] = weakref.WeakKeyDictionary()


@dataclass
class Relations:
    """What is known of the whole's results, by place."""

    sparse_upstream: bool
    """Whether upstream gradients are zero outside the sampled rows, as a weight's sum needs."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    values: dict[str, Relation] = field(default_factory=dict)
    """A result that is not here cannot be compared."""
    cost: float = 0.0


def relations_of(
    target: Target, case: Case, tile: Call, expected: Expected, allowance: float
) -> Relations:
    """`expected` is for the `tile` of this case. Raises Unrunnable if the case cannot be tiled."""
    options = []
    for sparse in _upstream_modes(target, tile):
        found = Relations(sparse)
        options.append(found)
        dims = _few_copies(target, case)
        if not (dims and (longer := _reference_at(target, case, dims, tile, found, allowance))):
            break
        general = _general_relations(target, case, tile.device, sparse)
        for place, want in expected.results.items():
            if (got := longer.results.get(place)) is None:
                continue
            if (shape := _predicted_shape(want.shape, got.shape, case, dims)) is not None:
                found.shapes[place] = shape
                holding = _holding(place, tile, expected, longer)
                relation = next((r for key, r in holding if key in general), None)
                found.values |= {place: relation} if relation else {}
        if not _has_its_upstream(found, tile, expected):
            found.values = {p: r for p, r in found.values.items() if not places.is_gradient(p)}
        if len(found.values) == len(expected.results):
            break
    best = max(options, key=lambda each: len(each.values))
    return replace(best, cost=sum(each.cost for each in options))


def share_compared(target: Target, case: Case, device: str) -> float | None:
    """The share of the results that a tiled case should get compared.

    None if it cannot be built, or if no input takes its fill. It runs only small cases.
    """
    plain = _plain(target, case)
    try:
        tile = tile_call(target, plain, device)
        whole = whole_call(target, plain.with_dims(_few_copies(target, plain) or {}), tile, False)
        is_sparse = any(isinstance(x, TiledOperand) and x.sparse for _, x in whole.operands())
        if not is_sparse and any(tiling.fill != "copies" for tiling in case.tiling or ()):
            return None
        if not target.has_reference:
            return 1.0
        results, share = run_reference(target, tile, _COST_LIMIT, fast=True).results, 0.0
        for sparse in _upstream_modes(target, tile):
            if share < 1:
                known = {key[0] for key in _general_relations(target, case, device, sparse)}
                share = max(share, len(known) / len(results))
    except (Unrunnable, ReferenceRaised):
        return None
    return share


def _upstream_modes(target: Target, tile: Call) -> tuple[bool, ...]:
    """The values of `Relations.sparse_upstream` to try."""
    return (False, True) if tile.gradients and target.domain.upstream.admits(0) else (False,)


def _has_its_upstream(found: Relations, tile: Call, expected: Expected) -> bool:
    """Whether each output that has an upstream gradient is compared, and its mask is known."""
    outputs = list(expected.outputs)
    for place in (outputs[position] for position in tile.gradients):
        if (relation := found.values.get(place)) is None:
            return False
        if place in expected.masks and relation.sampled and not found.sparse_upstream:
            return False
    return True


def _few_copies(target: Target, case: Case) -> Dims | None:
    """The tiled dims at two copies and a part, in which no mean is that of the tile."""
    return _allowed_near(target, case, {dim: 2 * n + n // 3 + 1 for dim, n in case.periods.items()})


def _allowed_near(target: Target, case: Case, sizes: Dims) -> Dims | None:
    """The case's dims, with these sizes rounded up as the harness needs. None passes the case's."""
    for multiple in (2**power for power in range(11)):
        dims = dict(case.dims)
        for dim, size in sizes.items():
            size = -(-size // multiple) * multiple
            dims[dim] = min(size + multiple * (size % case.periods[dim] == 0), case.dims[dim])
        if target.domain.is_consistent(dims, case.scalars):
            return dims
    return None


def _reference_at(
    target: Target, case: Case, dims: Dims, tile: Call, found: Relations, allowance: float
) -> Expected | None:
    """The reference's results on a smaller whole, or None if it raises there."""
    call = whole_call(target, case.with_dims(dims), tile, found.sparse_upstream, written_out=True)
    try:
        expected = run_reference(target, call, allowance, fast=True)
    except ReferenceRaised as error:
        if error.__cause__ and is_machine_error(error.__cause__):
            raise error.__cause__ from None
        return None
    found.cost += expected.cost
    return expected


def _general_relations(target: Target, case: Case, device: str, sparse: bool) -> set[Any]:
    """The relations that hold on ordinary values, up to as many copies as are cheap.

    The case's own values may hide a difference, and so may a block that is longer than its tile.
    """
    plain = _plain(target, case)
    known, key = _TESTED.setdefault(target, {}), (plain.dumps(), sparse)
    if key not in known:
        if len(known) >= _MOST_KEPT:
            known.clear()
        known[key] = _tested(target, plain, device, sparse)
    return known[key]


def _plain(target: Target, case: Case) -> Case:
    """With ordinary values, the tiled dims at their largest, and the others small."""
    tensors = {n: r and Recipe() for n, r in case.tensors.items()}
    upstream = tuple(recipe and Recipe() for recipe in case.upstream)
    plain = replace(case, tensors=tensors, upstream=upstream, seed=1, config=0)
    for name, dim in target.domain.dims.items():
        size = dim.high if name in case.periods else min(case.dims[name], dim.nearest(_SMALL_DIM))
        trial = plain.with_dims({name: size})
        if name in case.periods or target.domain.is_consistent(
            {**trial.dims, **case.periods}, case.scalars
        ):
            plain = trial
    return plain


def _tested(target: Target, case: Case, device: str, sparse: bool) -> set[Any]:
    tile, holding = tile_call(target, case, device), list[set[Any]]()
    try:
        expected = run_reference(target, tile, _COST_LIMIT, fast=True)
    except ReferenceRaised:
        return set()
    few = _few_copies(target, case) or {}
    for dim in case.periods if few else ():
        sizes = {name: few[name] for name in case.periods}
        while dims := _allowed_near(target, case, sizes):
            try:
                limit = _GROWTH**2 * _MOST_COST if holding else _COST_LIMIT
                longer = _reference_at(target, case, dims, tile, Relations(sparse), limit)
            except TooCostly:
                break
            if longer is None:
                return set()
            holding += [
                {key for p in expected.results for key, _ in _holding(p, tile, expected, longer)}
            ]
            elements = target.domain.elements(dims) + sum(map(torch.numel, longer.results.values()))
            is_enough = elements > _MOST_ELEMENTS or longer.cost > _MOST_COST
            if is_enough or not holding[-1] or dims[dim] == case.dims[dim]:
                break
            sizes[dim] = dims[dim] * _GROWTH + 1
    return set.intersection(*holding) if holding else set()


def _holding(
    place: str, tile: Call, expected: Expected, longer: Expected
) -> Iterator[tuple[Any, Relation]]:
    """The relations that hold between two results, each with a key. The strongest comes first."""
    want, got = expected.results[place], longer.results.get(place)
    if got is None or got.dim() != want.dim() or want.is_complex():
        return
    sizes = list(zip(want.shape, got.shape, strict=True))
    if any(size < period or (size and not period) for period, size in sizes):
        return
    grown = [axis for axis, (period, size) in enumerate(sizes) if size > period]
    want, got = want.double().contiguous(), got.to(want.device, torch.float64, copy=True)
    rests: dict[str, torch.Tensor | None] = {"zeros": torch.zeros_like(want)}
    for name, operand in tile.operands():
        if place == places.updated(name) or place in expected.returned_inputs.get(name, ()):
            rests["unchanged"] = operand.values
    masks = [_mask(each, place, result) for each, result in ((expected, want), (longer, got))]
    subsets = [c for n in range(1, len(grown) + 1) for c in itertools.combinations(grown, n)]
    options: list[tuple[tuple[int, ...], str]] = [((), "")]
    options += [(axes, rest) for axes in subsets for rest in rests]
    options += [(axes, "") for axes in subsets]
    for axes, rest in options:
        relation = Relation(axes, rests.get(rest))
        of_masks = Relation(axes, torch.ones_like(want) if rest else None)
        # Rows that are not judged must still be alike, or the sampled ones may agree by luck.
        tested = (
            Relation(axes, _other_copy(got, want.shape, axes)) if axes and not rest else relation
        )
        if _is_close(got, want, tested):
            is_masked = place in expected.masks or place in longer.masks
            if not is_masked or _is_close(masks[1], masks[0], of_masks):
                yield (place, axes, rest), relation


def _other_copy(whole: torch.Tensor, shape: torch.Size, axes: tuple[int, ...]) -> torch.Tensor:
    """For each element of the tile, a copy that is not in a sampled row, if there is one."""
    for axis, (period, size) in enumerate(zip(shape, whole.shape, strict=True)):
        rows = torch.arange(size - period, size, device=whole.device)
        if axis in axes:
            is_taken = rows == sampled_rows(period, size, whole.device)
            rows = torch.where(is_taken & (rows >= period), rows - period, rows)
        whole = whole.index_select(axis, rows)
    return whole


def _mask(expected: Expected, place: str, result: torch.Tensor) -> torch.Tensor:
    mask = expected.masks.get(place)
    return result.new_ones(()).expand(result.shape) if mask is None else mask.double().contiguous()


def _is_close(got: torch.Tensor, want: torch.Tensor, relation: Relation) -> bool:
    folded = worst_copies(got, want, relation)[0]
    size = float(want.abs().nan_to_num(0, 0).max()) if want.numel() else 0.0
    return torch.allclose(folded, want, 0, _TOLERANCE * size, equal_nan=True)


def _predicted_shape(
    tile: torch.Size, longer: torch.Size, case: Case, dims: Mapping[str, int]
) -> tuple[int, ...] | None:
    """The whole's shape, if each axis is in proportion to some of the tiled dims."""
    periods, shape = case.periods, list[int]()
    subsets = [c for n in range(len(periods) + 1) for c in itertools.combinations(periods, n)]

    def product(of: Mapping[str, int], names: tuple[str, ...]) -> int:
        return math.prod(of[name] for name in names)

    for short, long in zip(tile, longer, strict=False):
        fitting = (c for c in subsets if short * product(dims, c) == long * product(periods, c))
        sizes = {short * product(case.dims, c) // product(periods, c) for c in fitting}
        if len(sizes) != 1:
            return None
        shape += sizes
    return tuple(shape) if len(tile) == len(longer) else None
