"""Builds a tiled case: first its tile, an ordinary call at small dims, and from that the whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fuzzkern.harness.target import Target
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, InputType, Operand
from fuzzkern.inputs.indices import IndexInput
from fuzzkern.inputs.lengths import LengthsInput
from fuzzkern.inputs.lists import ListInput
from fuzzkern.inputs.patterns import pattern
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.inputs.tiles import sampled_rows, write_tiles
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Layout, Recipe
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.shapes import evaluate, names_in
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import Call, build_call, built_by, interpreted
from fuzzkern.runtime.tiled.operand import TiledOperand, placeholder

_MOST_LISTED = 2**22
"""Elements of an input that is built in Python, such as lengths."""
_UNKNOWN_PERIOD = 61
"""For an upstream gradient that no reference has asked for."""


def plain_tiles(case: Case) -> Case:
    """The case without what tiles cannot have: garbage, and broadcast or far axes."""
    for name, recipe in case.recipes().items():
        case = case.with_layout(name, replace(recipe.layout, broadcast=(), far=None))
    return replace(case, garbage={})


def tile_call(target: Target, case: Case, device: str) -> Call:
    """The call of which the case's tensors are copies. The reference gets this one."""
    small = plain_tiles(case).with_dims(case.periods)
    if not target.domain.is_consistent(small.dims, small.scalars):
        raise Unrunnable(f"the harness does not allow a tile of {dict(small.dims)}")
    return build_call(target, small, device)


def judged_call(target: Target, case: Case, device: str) -> Call:
    """The call that the reference gets, of any case: its tile, if it has one."""
    return (tile_call if case.periods else build_call)(target, case, device)


def kernels_call(target: Target, case: Case, device: str) -> Call:
    """The arguments that the kernel gets, of any case. Tiled ones are not written out."""
    call = judged_call(target, case, device)
    return whole_call(target, case, call, sparse_upstream=False) if case.periods else call


def whole_call(
    target: Target, case: Case, tile: Call, sparse_upstream: bool, written_out: bool = False
) -> Call:
    """The call at the case's own dims. Raises Unrunnable if copies would be no valid input.

    Its tensors are `TiledOperand`s, unless `written_out`. With `sparse_upstream`, an upstream
    gradient is zero outside the sampled rows.
    """
    domain, case = target.domain, plain_tiles(case)
    recipes, small = case.input_recipes(), case.with_dims(case.periods)
    arguments: dict[str, Any] = {}
    built: dict[str, Any] = {}
    for name, spec in domain.build_order:
        given = tile.arguments[name]
        if name in case.same or (given is None and spec.optional):
            first = case.same.get(name, "")
            arguments[name], built[name] = arguments.get(first), built.get(first)
            continue
        context = BuildContext(
            name, case, tile.device, name in target.inplace, built, domain.admits
        )
        argument = _enlarged(spec, recipes.get(name), given, small, context)
        arguments[name] = built[name] = argument
        if written_out:
            argument = _written_out(argument)
            arguments[name], built[name] = interpreted(spec, argument, context, add_garbage=False)

    def upstream(position: int, shape: tuple[int, ...], dtype: torch.dtype) -> Operand | None:
        spec, recipe = domain.upstream, case.upstream[position % len(case.upstream)]
        given = tile.gradient(position, [min(n, _UNKNOWN_PERIOD) for n in shape], dtype)
        if given is None or recipe is None:
            return None
        grown = _grown_axes(given.values, shape, "an upstream gradient")
        if grown and spec.transform:
            raise Unrunnable("the upstream gradient has a transform, which copies may break")
        strides, offset = spec.placement(recipe.layout, shape, dtype_name(dtype))
        whole, sparse = placeholder(given.values, shape), grown * sparse_upstream
        made = TiledOperand(whole, strides, offset, tile=given.values, sparse=sparse)
        return made.written_out() if written_out else made

    ordered = {name: arguments[name] for name in domain.inputs}
    return Call(ordered, case.dtype, tile.device, tile.grad, upstream, case.config, case.seed)


def _written_out(argument: Any) -> Any:
    return tree_map_only(TiledOperand, TiledOperand.written_out, argument)


def _enlarged(spec: InputType, recipe: Any, given: Any, small: Case, context: BuildContext) -> Any:
    """One argument at the whole's dims. What is not tiled is built there as in any case."""
    dims = context.case.dims
    if isinstance(spec, ArrayInput):
        return _array(spec, recipe, given, small, context)
    if isinstance(spec, ListInput) and isinstance(spec.item, ArrayInput):
        items, tiles = spec.items(recipe, context.case), spec.items(recipe, small)
        if len(items) != len(tiles):
            raise Unrunnable(f"the length of {context.name} cannot be tiled")
        return [
            _array(spec.item, each, operand, of_tile, context._replace(case=whole))
            for (each, whole), (_, of_tile), operand in zip(items, tiles, given, strict=True)
        ]
    if isinstance(spec, LengthsInput) and spec.low and spec.high and spec.total is None:
        if spec.bounds(dims) == spec.bounds(small.dims):
            shape = spec.shape_at(dims)
            _grown_axes(given.values, shape, context.name)
            whole = placeholder(given.values, shape)
            return TiledOperand(whole, layouts.strides(Layout(), shape), tile=given.values)
    if spec.elements(dims) > _MOST_LISTED:
        raise Unrunnable(f"{context.name} cannot be tiled")
    needed = {n: _written_out(x) if n in spec.needs else x for n, x in context.built.items()}
    return built_by(spec.build, recipe, context._replace(built=needed))


def _array(
    spec: ArrayInput, recipe: Recipe, given: Operand, small: Case, context: BuildContext
) -> Operand:
    case, name, values = context.case, context.name, given.values
    shape = spec.shape_at(case.dims)
    grown = _grown_axes(values, shape, name)
    if isinstance(spec, IndexInput):
        values = _moved(values, spec, small.dims, case.dims)
    if not grown:
        return Operand(values, given.strides, given.offset)
    fill, rest = "", 0
    if isinstance(spec, IndexInput) and spec.also:
        fill, rest = "padding", spec.also[0]
    elif type(spec) is TensorInput and spec.admits(0) and not (spec.transform or spec.derive):
        fill = "zeros"
    filled = {tiling.dim for tiling in case.tiling or () if tiling.fill == fill}
    sparse = tuple(axis for axis in grown if filled.intersection(names_in(spec.shape[axis])))
    unique = len(spec.unique) if isinstance(spec, IndexInput) else 0
    if any(axis >= len(shape) - unique and axis not in sparse for axis in grown):
        raise Unrunnable(f"{name} holds unique indices, which copies would repeat")
    if spec.transform or spec.derive:
        _check_transform(spec, values, grown, small, context)
    layout = Layout() if spec.parameter else recipe.layout
    layout = replace(layout, order=(1,)) if getattr(spec, "column_major", False) else layout
    strides, offset = spec.placement(layout, shape, dtype_name(values.dtype))
    if spec.strides_of:
        strides = context.built[spec.strides_of].strides
    whole = placeholder(values, shape)
    return TiledOperand(whole, strides, offset, tile=values, sparse=sparse, rest=rest)


def _grown_axes(tile: torch.Tensor, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    pairs = list(zip(tile.shape, shape, strict=False))
    if tile.dim() != len(shape) or any(size < n or (size and not n) for n, size in pairs):
        raise Unrunnable(f"{name} of shape {list(shape)} cannot be tiled by {list(tile.shape)}")
    return tuple(axis for axis, (period, size) in enumerate(pairs) if size > period)


def _moved(
    indices: torch.Tensor, spec: IndexInput, small: Mapping[str, int], dims: Mapping[str, int]
) -> torch.Tensor:
    """Each index moves to the sampled copy of its row."""
    period, size = evaluate(spec.below, small), evaluate(spec.below, dims)
    if size == period or not indices.numel():
        return indices
    if size < period:
        raise Unrunnable(f"{spec.below} is smaller than in the tile")
    wide = indices.long()
    moved = sampled_rows(period, size, indices.device)[wide.clamp(0, period - 1)]
    is_kept = torch.isin(wide, wide.new_tensor(spec.also))
    return torch.where(is_kept, wide, moved).to(indices.dtype)


def _check_transform(
    spec: ArrayInput, tile: torch.Tensor, grown: tuple[int, ...], small: Case, context: BuildContext
) -> None:
    """Copies of transformed rows are valid only if transforming copies of the rows gives them."""
    device = context.device
    longer = small.with_dims({dim: 2 * n + 1 for dim, n in context.case.periods.items()})
    rows = pattern("normal", tuple(tile.shape), 0, 0, device)
    copies = write_tiles(rows.new_empty(spec.shape_at(longer.dims)), rows)

    def transformed(values: torch.Tensor, case: Case) -> torch.Tensor:
        if spec.derive:
            return spec.derive(values.clone(), case.dims, case.seed).double()
        assert spec.transform is not None
        return spec.transform(values.clone()).double()

    try:
        after = write_tiles(torch.empty_like(copies), transformed(rows, small))
        is_alike = torch.allclose(transformed(copies, longer), after, 1e-9, 1e-12, equal_nan=True)
    except Exception:  # It may count on a shape that the harness declares.
        is_alike = False
    if not is_alike:
        axes = " ".join(spec.shape[axis] for axis in grown)
        raise Unrunnable(f"the transform of {context.name} does not treat all of {axes} alike")
