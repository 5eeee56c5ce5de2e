"""Writes a case's inputs as plain torch statements, for an exported script."""

from __future__ import annotations

import inspect
import keyword
import math

import torch

from fuzzkern.harness.target import Target
from fuzzkern.inputs import patterns
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Layout, Values
from fuzzkern.model.dtypes import dtype_name, is_float8, storable
from fuzzkern.runtime.call import Operand, build_call
from fuzzkern.runtime.memory import bits, span
from fuzzkern.runtime.reference.expected import run_reference

_MAX_LITERAL = 64
_MAX_EXCEPTIONS = 16
_RESERVED = {"torch", "fk", "functools", "inputs", "upstream", "nan", "inf", "pattern", "strided"}
_RESERVED |= {"random_tables", "len", "pow", "range", "enumerate", "zip", "str", "int", "tuple"}
_STRIDED = '''
def strided(values, strides, offset, storage):
    """The same values, laid out with these strides in a storage of this many elements."""
    result = values.new_empty(storage).as_strided(values.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct] = values[distinct]
    return result
'''


def input_statements(target: Target, case: Case, device: str) -> str:
    """Source that defines `inputs` and `upstream`, with the very bits of the case."""
    call = build_call(target, case, device)
    run_reference(target, call, math.inf)  # The outputs' shapes decide the upstream gradients'.
    lines: list[str] = []
    variables: dict[Operand, str] = {}
    named = [*call.operands(), *((f"upstream.{at}", made) for at, made in call.gradients.items())]
    for position, (name, operand) in enumerate(named):
        variable = name.replace(".", "_")
        if not variable.isidentifier() or keyword.iskeyword(variable) or variable in _RESERVED:
            variable = f"tensor_{position}"
        variables[operand] = variable
        lines += _tensor(variable, operand, _recipe_values(case, name), case.seed_for(name))
        lines += [f"{variable}.requires_grad_()"] * (name in call.grad)
    recipes, arguments = case.input_recipes(), []
    for name, argument in call.arguments.items():
        if isinstance(argument, Operand):
            arguments.append(f"{name!r}: {variables[argument]}")
        else:
            arguments.append(
                f"{name!r}: {target.inputs[name].literal(recipes.get(name), argument)}"
            )
    last = max(call.gradients, default=-1)
    upstream = (variables.get(call.gradients.get(at), "None") for at in range(last + 1))  # type: ignore[arg-type]
    lines += ["", f"inputs = {{{', '.join(arguments)}}}", f"upstream = [{', '.join(upstream)}]"]
    body = "\n".join(lines)
    helpers = [_STRIDED.strip()] if "= strided(" in body else []
    if "= pattern(" in body:
        helpers += [
            inspect.getsource(f).strip() for f in (patterns.random_tables, patterns.pattern)
        ]
    return "\n\n\n".join([*helpers, body])


def _recipe_values(case: Case, name: str) -> Values | None:
    """The values in the recipe of an array or an upstream gradient, and None for other inputs."""
    recipe = case.tensors.get(name)
    if name.startswith("upstream.") and recipe is None:
        recipe = case.upstream[int(name.partition(".")[2]) % len(case.upstream)]
    return recipe.values if recipe else None


def _tensor(variable: str, operand: Operand, recipe: Values | None, seed: int) -> list[str]:
    values = operand.values.cpu().contiguous()
    shape = tuple(values.shape)
    lines = _compact(variable, values, recipe, seed) or [
        f"{variable} = torch.tensor({_literal(values)}, dtype={values.dtype})"
        + ("" if values.numel() else f".reshape({shape})")
    ]
    if operand.offset or operand.strides != layouts.strides(Layout(), shape):
        storage = operand.offset + span(shape, operand.strides)
        lines += [
            f"{variable} = strided({variable}, {operand.strides}, {operand.offset}, {storage})"
        ]
    return lines


def _compact(variable: str, values: torch.Tensor, recipe: Values | None, seed: int) -> list[str]:
    """A background and a few assignments, if that gives the same bits."""
    if not values.numel():
        return []
    shape, dtype = tuple(values.shape), values.dtype
    # Releases of torch differ on a number past a float8's largest, so none is written.
    limit = torch.finfo(dtype).max if is_float8(dtype) else math.inf
    common = values.flatten()[bits(values).flatten().mode().indices]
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
            differing = (bits(scope[variable]) != bits(values)).nonzero().tolist()  # type: ignore[arg-type]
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
