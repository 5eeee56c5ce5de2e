"""`fk.indices`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, DrawContext, Operand
from fuzzkern.inputs.draw import draw_box, with_mark
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Mark, Recipe
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.shapes import Dims, evaluate, one_size, split_shape

_LAST_INDEX = 1e18
"""As a mark: the largest index that is allowed."""


@dataclass(frozen=True, kw_only=True)
class IndexInput(ArrayInput):
    tag = "indices"

    below: str
    also: tuple[int, ...] = ()

    def sizes(self) -> Iterable[str]:
        return (*self.shape, self.below)

    def admits_dims(self, dims: Dims) -> bool:
        shortest = min(self.shape_at(dims), default=1)
        return shortest == 0 or (shortest > 0 and evaluate(self.below, dims) >= 1)

    def mutate(self, recipe: Recipe, context: DrawContext) -> Recipe:
        rng = context.rng
        if rng.random() < 0.35:
            pattern = rng.choice(("constant", "ramp", "integers", "normal"))
            return Recipe(recipe.layout, replace(recipe.values, pattern=pattern))
        value = rng.choice((0, _LAST_INDEX, *self.also, *self.also))
        mark = Mark(repr(float(value)), draw_box(context.shape, rng))
        return Recipe(recipe.layout, with_mark(recipe.values, mark))

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        import torch

        from fuzzkern.inputs.build import distinct_shape, write_mark
        from fuzzkern.inputs.patterns import pattern

        case, device, kind = context.case, context.device, recipe.values.pattern
        shape, seed = self.shape_at(case.dims), case.seed_for(context.name)
        strides, below = layouts.strides(recipe.layout, shape), evaluate(self.below, case.dims)
        distinct = distinct_shape(strides, shape, recipe.values)
        if kind == "ramp":
            values = pattern("ramp", distinct, seed, recipe.values.axis, device) * 64 - 1
        elif kind == "constant":
            values = pattern("constant", distinct, seed, 0, device) * seed
        else:
            count = 3 if kind == "integers" else below
            values = pattern("uniform", distinct, seed, 0, device) * count
        values = values.long() % max(below, 1)
        for mark in recipe.values.marks:
            value = int(float(mark.value))
            write_mark(values, mark, value if value in self.also else min(max(value, 0), below - 1))
        values = values.to(getattr(torch, self.dtype or case.dtype)).expand(shape)
        return Operand(values, strides, recipe.layout.offset)

    def misfit(self, name: str, recipe: Recipe | None) -> str | None:
        for mark in recipe.values.marks if recipe else ():
            if not math.isfinite(float(mark.value)):
                return f"{name} holds indices, and cannot be marked with {mark.value}"
        return super().misfit(name, recipe)

    def forced_by_shape(self, name: str, recipe: Recipe, case: Case) -> str | None:
        repeats = self.elements(case.dims) > evaluate(self.below, case.dims)
        return f"{name} has repeats" if repeats else None


def indices(
    shape: str,
    below: str | int,
    also: Iterable[int] = (),
    dtype: object = "int64",
    contiguous: bool = False,
    optional: bool = False,
) -> IndexInput:
    """Integers in `[0, below)`, plus the values in `also`."""
    extra = tuple(also) if isinstance(also, Iterable) else (also,)
    if not all(isinstance(value, int) for value in extra):
        raise HarnessError(f"also must be a list of integers, not {also!r}")
    axes, limit = split_shape(shape), one_size(below)
    return IndexInput(
        axes, dtype_name(dtype), contiguous=contiguous, optional=optional, below=limit, also=extra
    )
