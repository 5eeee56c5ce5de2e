"""`fk.tensor` and `fk.gradient`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs import garbage
from fuzzkern.inputs.array import ArrayInput, holds, layout_fields
from fuzzkern.inputs.base import (
    BuildContext,
    Declaration,
    DrawContext,
    InputType,
    Operand,
    interval,
)
from fuzzkern.inputs.draw import masked, vary_values
from fuzzkern.inputs.function import needs_of
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.dtypes import FLOATS, INTEGERS, dtype_name, is_float8
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import split_shape

_SPECIALS = ("nan", "inf", "-inf")
_MASKED_SHARE = 0.4
"""How many fresh cases, and how many mutations of its values, give a tensor a `special` value."""
Range = tuple[float | None, float | None]


class TensorInput(ArrayInput):
    tag, numeric = "tensor", True

    def linked(self, name: str, declaration: Declaration) -> InputType:
        inputs = declaration.inputs
        if self.strides_of is not None:
            self._check_lender(name, declaration)
        tensors = (spec for spec in inputs.values() if isinstance(spec, TensorInput))
        return replace(self, lends_strides=any(spec.strides_of == name for spec in tensors))

    def _check_lender(self, name: str, declaration: Declaration) -> None:
        lender = declaration.inputs.get(self.strides_of or "")
        if type(lender) is not TensorInput or self.strides_of in declaration.dims:
            problem = "is not an input made by fk.tensor"
        elif lender.shape != self.shape:
            problem = f"has another shape, {' '.join(lender.shape)!r}"
        elif lender.optional:
            problem = "is optional"
        elif lender.dense_axes < self.dense_axes and not lender.strides_of:
            problem = "is declared less contiguous"
        elif any(self.row_multiple(d) > lender.row_multiple(d) for d in ("float16", "float32")):
            problem = "" if lender.contiguous else "is declared less aligned"
        else:
            problem = ""
        if problem:
            raise HarnessError(
                f"input {name!r} takes the strides of {self.strides_of!r}, which {problem}"
            )

    def check(self, name: str, dtypes: Collection[str]) -> None:
        super().check(name, dtypes)
        dtypes = [self.dtype] if self.dtype else dtypes
        for special in self.special:
            if not any(holds(dtype, float(special)) for dtype in dtypes):
                raise HarnessError(f"input {name!r} is {', '.join(dtypes)}, which has no {special}")
        if self.range is None or self.transform:
            return
        # A range may lie between two of float8's few values, or start past a dtype's largest.
        one_sided = math.inf in map(abs, self.range)
        for dtype in (dtype for dtype in dtypes if one_sided or is_float8(dtype)):
            if not self.admits(_largest_up_to(self.range[1], dtype)):
                raise HarnessError(
                    f"input {name!r} has range={self.range}, which holds no {dtype} value;"
                    " widen it, or give the input another dtype"
                )

    def first_recipe(self, context: DrawContext) -> Recipe:
        if self.special and context.rng.random() < _MASKED_SHARE:
            return Recipe(values=masked(Values(), self, context))
        return self.nominal()

    def mutate(self, recipe: Recipe, context: DrawContext) -> Recipe:
        is_mask = self.special and context.rng.random() < _MASKED_SHARE
        return replace(
            recipe, values=(masked if is_mask else vary_values)(recipe.values, self, context)
        )

    def describe(self, name: str, recipe: Recipe, aspect: str, case: Case) -> str:
        if aspect == garbage.ASPECT:
            return garbage.describe(name, case)
        return super().describe(name, recipe, aspect, case)

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        from fuzzkern.inputs import build

        spec, case = self, context.case
        if context.inplace:  # Nobody may write to a broadcast tensor.
            recipe = replace(recipe, layout=replace(recipe.layout, broadcast=()))
        if self.parameter:
            recipe = replace(recipe, layout=Layout())
        if derive := self.derive:
            spec = replace(self, transform=lambda values: derive(values, case.dims, case.seed))
        shape, seed = self.shape_at(case.dims), case.seed_for(context.name)
        made = build.tensor(recipe, spec, self.dtype or case.dtype, shape, seed, context.device)
        if self.strides_of is None:
            return made
        return replace(made, strides=context.built[self.strides_of].strides)


def tensor(
    shape: str,
    dtype: object = None,
    range: Range | None = None,
    finite: bool = False,
    contiguous: bool | str = False,
    optional: bool = False,
    transform: Callable[[Any], Any] | None = None,
    *,
    special: Iterable[str | float] | None = None,
    align: int | None = None,
    strides_of: str | None = None,
    dead: Callable[..., Any] | None = None,
) -> TensorInput:
    """A tensor, in the case's working dtype unless `dtype` fixes one.

    docs/inputs.md explains each argument.
    """
    if transform is not None and not callable(transform):
        raise HarnessError(f"transform must be a function, not {transform!r}")
    if not isinstance(strides_of, str | None):
        raise HarnessError(f"strides_of must be the name of an input, not {strides_of!r}")
    axes = split_shape(shape)
    one_sided = isinstance(range, tuple | list) and None in range
    needs = () if dead is None else needs_of(dead, "dead")
    return TensorInput(
        axes,
        None if dtype is None else dtype_name(dtype),
        None if range is None else _range(range),
        finite or one_sided or special is not None,
        optional=optional,
        transform=transform,
        special=() if special is None else _specials(special),
        strides_of=strides_of,
        dead=dead,
        has_dead=dead is not None,
        needs=needs if strides_of is None else (*needs, strides_of),
        **layout_fields(axes, contiguous, align),
    )


def gradient(
    range: Range | None = None,
    finite: bool = False,
    contiguous: bool = False,
    transform: Callable[[Any], Any] | None = None,
    *,
    special: Iterable[str | float] | None = None,
    align: int | None = None,
) -> TensorInput:
    """Limits on the upstream gradients, for `target(upstream=...)`."""
    if isinstance(contiguous, str):
        raise HarnessError("a gradient has no named dims, so contiguous must be True or False")
    return tensor(
        "", None, range, finite, contiguous, False, transform, special=special, align=align
    )


def _largest_up_to(limit: float, dtype: str) -> float:
    """The dtype's largest finite value that is not above the limit, or else its smallest."""
    if dtype in FLOATS:
        return FLOATS[dtype].rounded_down(limit)
    least, most = INTEGERS[dtype]
    return math.floor(min(max(limit, least), most))


def _range(declared: object) -> tuple[float, float]:
    if isinstance(declared, tuple | list) and len(declared) == 2 and None in declared:
        low, high = declared
        declared = (-math.inf if low is None else low, math.inf if high is None else high)
    return interval("range", declared)


def _specials(declared: Iterable[str | float]) -> tuple[str, ...]:
    many = isinstance(declared, Iterable) and not isinstance(declared, str)
    names = [str(value).lower().removeprefix("+") for value in (declared if many else [declared])]
    for name in names:
        if name not in _SPECIALS:
            raise HarnessError(unknown("special value", name, _SPECIALS))
    return tuple(name for name in _SPECIALS if name in names)
