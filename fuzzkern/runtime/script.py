"""Writes a case's inputs as plain torch statements, for an exported script."""

from __future__ import annotations

import inspect
import keyword
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fuzzkern.harness.target import Target
from fuzzkern.inputs import patterns, tiles
from fuzzkern.inputs.base import input_name
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.dtypes import dtype_name, is_float8, storable
from fuzzkern.model.shapes import Dims
from fuzzkern.runtime.call import Call, Operand, operands_in
from fuzzkern.runtime.memory import bits, span
from fuzzkern.runtime.shown_dims import shown_dims, wanted_dims
from fuzzkern.runtime.tiled.operand import TiledOperand
from fuzzkern.runtime.upstream import call_with_upstream

_MAX_LITERAL = 64
_MAX_EXCEPTIONS = 16
_RESERVED = {"torch", "fk", "functools", "inputs", "upstream", "nan", "inf", "pattern", "strided"}
_RESERVED |= {"random_tables", "len", "pow", "range", "enumerate", "zip", "str", "int", "tuple"}
_RESERVED |= {"earlier_calls", "reference_inputs", "dead", "write_tiles", "DEVICE"}
_STRIDED = '''
def strided(values, strides, offset, storage):
    """The same values, laid out with these strides in a storage of this many elements."""
    result = values.new_empty(storage).as_strided(values.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct] = values[distinct]
    return result
'''


class _Source(str):
    """Python source, which `repr` of a container leaves as it is."""

    def __repr__(self) -> str:
        return str(self)


def input_statements(target: Target, case: Case, device: str, for_reference: bool = False) -> str:
    """Source that defines `inputs` and `upstream`, with the very bits of the case.

    `for_reference` adds `reference_inputs`: with zeros in dead elements, and with quantised
    tensors dequantised to float64 unless the reference takes their scales.
    """
    call = call_with_upstream(target, case, device)
    lines: list[str] = []
    variables: dict[Operand, str] = {}
    named = [*call.operands(), *((f"upstream.{at}", made) for at, made in call.gradients.items())]
    if for_reference:
        named += [(name, x.logical) for name, x in call.operands() if x.logical]
    for name, operand in named:
        variables[operand] = variable = _variable(name, list(variables.values()))
        lines += _tensor(variable, operand, _recipe_values(case, name), case.seed_for(name))
        lines += [f"{variable}.requires_grad_()"] * (name in call.grad)
    recipes = case.input_recipes()

    def source(name: str, argument: Any) -> str:
        if isinstance(argument, Operand):
            return variables[argument]
        if not any(operands_in(name, argument)):
            return target.inputs[name].literal(recipes.get(name), argument)
        return repr(tree_map_only(Operand, lambda x: _Source(variables[x]), argument))

    def mapping(arguments: Mapping[str, Any], dims: Dims) -> str:
        entries = {name: _Source(source(name, argument)) for name, argument in arguments.items()}
        return repr(entries | dict(dims))

    last = max(call.gradients, default=-1)
    upstream = (variables.get(call.gradients.get(at), "None") for at in range(last + 1))  # type: ignore[arg-type]
    lines += ["", f"inputs = {mapping(call.arguments, _hidden_dims(target, case, call))}"]
    lines += [f"reference_inputs = {mapping(call.logical.arguments, {})}"] if for_reference else []
    lines += [f"upstream = [{', '.join(upstream)}]"]
    body = "\n".join(lines)
    helpers = [_STRIDED.strip()] if "= strided(" in body else []
    if "= pattern(" in body:
        helpers += [
            inspect.getsource(f).strip() for f in (patterns.random_tables, patterns.pattern)
        ]
    if "= write_tiles(" in body:
        functions = tiles.tile_views, tiles.sampled_rows, tiles.sampled_view, tiles.write_tiles
        helpers += [inspect.getsource(function).strip() for function in functions]
    return "\n\n\n".join([*helpers, body])


def _variable(name: str, taken: list[str]) -> str:
    variable = re.sub(r"[.\[]", "_", name).replace("]", "")
    if not variable.isidentifier() or keyword.iskeyword(variable) or variable in _RESERVED:
        variable = f"tensor_{len(taken)}"
    while variable in taken:
        variable += "_"
    return variable


def _hidden_dims(target: Target, case: Case, call: Call) -> Dims:
    """The dims that `fk.check` may need for masks and scales, and cannot read off the shapes."""
    if not wanted_dims(target.domain):
        return {}
    known = {*shown_dims(target.domain, call.arguments, {}), *target.inputs}
    return {name: size for name, size in case.dims.items() if name not in known}


def _recipe_values(case: Case, name: str) -> Values | None:
    """The values in the recipe of an array or an upstream gradient, and None for other inputs."""
    recipe = case.tensors.get(name)
    if name.startswith("upstream.") and recipe is None:
        recipe = case.upstream[int(name.partition(".")[2]) % len(case.upstream)]
    if item := re.fullmatch(r"[^\[]+\[(\d+)\]", name):
        match case.extras.get(input_name(name)):
            case (_, (_, *_) as items, _):
                recipe = items[int(item[1]) % len(items)]
    return recipe.values if isinstance(recipe, Recipe) else None


def _tensor(variable: str, operand: Operand, recipe: Values | None, seed: int) -> list[str]:
    if isinstance(operand, TiledOperand):
        return [
            *_tensor(variable, Operand.like(operand.tile.contiguous()), recipe, seed),
            _tiled(variable, operand),
        ]
    values = operand.values.cpu().contiguous()
    shape = tuple(values.shape)
    lines = _compact(variable, values, recipe, seed)
    if not lines and operand.dead is not None:
        lines = _compact_but_for_dead(variable, values, operand.dead.cpu(), recipe, seed)
    lines = lines or [
        f"{variable} = torch.tensor({_literal(values)}, dtype={values.dtype})"
        + ("" if values.numel() else f".reshape({shape})")
    ]
    if operand.offset or operand.strides != layouts.strides(Layout(), shape):
        storage = operand.offset + span(shape, operand.strides)
        lines += [
            f"{variable} = strided({variable}, {operand.strides}, {operand.offset}, {storage})"
        ]
    return lines


def _tiled(variable: str, operand: TiledOperand) -> str:
    """Only a standalone script has such a tensor, and it defines `DEVICE`."""
    shape, strides = tuple(operand.values.shape), operand.strides
    storage = f"{variable}.new_empty({operand.offset + span(shape, strides)}, device=DEVICE)"
    whole = f"{storage}.as_strided({shape}, {strides}, {operand.offset})"
    fill = f", {operand.sparse}, {operand.rest}" * bool(operand.sparse)
    return f"{variable} = write_tiles({whole}, {variable}{fill})"


def _compact_but_for_dead(
    variable: str, values: torch.Tensor, dead: torch.Tensor, recipe: Values | None, seed: int
) -> list[str]:
    """As `_compact`, and then one number for all the dead elements, if they hold just one."""
    if is_float8(values.dtype) or len(bits(values)[dead].unique()) != 1 or dead.all():
        return []
    if not (lines := _compact(variable, values, recipe, seed, ~dead)):
        return []
    mask = dead
    for axis in range(mask.dim()):
        if (mask == mask.narrow(axis, 0, 1)).all():
            mask = mask.narrow(axis, 0, 1)
    garbage = values[dead][0]
    if not torch.equal(bits(torch.tensor(garbage.item(), dtype=values.dtype)), bits(garbage)):
        return []  # A NaN with other bits.
    lines.append(f"dead = torch.tensor({mask.int().tolist()}).bool()")
    return [*lines, f"{variable}.masked_fill_(dead, {garbage.item()!r})"]


def _compact(
    variable: str,
    values: torch.Tensor,
    recipe: Values | None,
    seed: int,
    live: torch.Tensor | None = None,
) -> list[str]:
    """A background and a few assignments, if that gives the same bits in the `live` elements."""
    if not values.numel():
        return []
    shape, dtype = tuple(values.shape), values.dtype
    # Releases of torch differ on a number past a float8's largest, so none is written.
    limit = torch.finfo(dtype).max if is_float8(dtype) else math.inf
    live = torch.ones(shape, dtype=torch.bool) if live is None else live
    common = bits(values)[live].mode().values.view(dtype)
    backgrounds = [[f"{variable} = torch.full({shape}, {_literal(common)}, dtype={dtype})"]]
    if recipe is not None and values.numel() > _MAX_LITERAL:
        noise = f"{variable} = pattern({recipe.pattern!r}, {shape}, {seed}, {recipe.axis}, 'cpu')"
        noise += f" * {recipe.scale!r}" * (recipe.scale != 1) + f" + {recipe.shift!r}" * bool(
            recipe.shift
        )
        clamp = f".clamp({-limit}, {limit})" if limit < math.inf else ""
        backgrounds.append([noise, f"{variable} = {variable}.float(){clamp}.to({dtype})"])
    for lines in backgrounds:
        marked = [*lines, *_marks(variable, shape, recipe, dtype_name(dtype), limit)]
        for statements in (lines, marked):
            scope = {"torch": torch, "pattern": patterns.pattern, "nan": math.nan, "inf": math.inf}
            try:
                exec("\n".join(statements), scope)
            except RuntimeError:  # A mark that the dtype cannot hold.
                continue
            made = bits(scope[variable])  # type: ignore[arg-type]
            differing = ((made != bits(values)) & live).nonzero().tolist()
            if len(differing) <= min(_MAX_EXCEPTIONS, values.numel() // 8):
                fixes = (f"{variable}{at} = {_literal(values[tuple(at)])}" for at in differing)
                return [*statements, *fixes]
    return []


def _marks(
    variable: str, shape: tuple[int, ...], recipe: Values | None, dtype: str, limit: float
) -> list[str]:
    lines = []
    for mark in recipe.marks if recipe else ():
        box = (":" if s.start is None else f"{s.start}:{s.stop}" for s in mark.slices(shape))
        value = storable(float(mark.value), dtype)
        value = min(max(value, -limit), limit) if math.isfinite(value) else value
        lines.append(f"{variable}[{', '.join(box) or '...'}] = {value!r}")
    return lines


def _literal(values: torch.Tensor) -> str:
    """With the fewest digits that give the same bits."""
    if values.dim():
        separator = ", " if values.dim() == 1 else ",\n    "
        return f"[{separator.join(map(_literal, values))}]"
    number = values.item()
    if isinstance(number, float) and math.isfinite(number):
        for digits in (3, 5, 7, 9):
            short = float(f"{number:.{digits}g}")
            if abs(short) <= torch.finfo(values.dtype).max and values.new_tensor(short) == values:
                return repr(short)
    return repr(number)
