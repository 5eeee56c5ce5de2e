"""`fk.indices`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, DrawContext, Operand
from fuzzkern.inputs.draw import draw_box, with_mark
from fuzzkern.model.case import Case, Mark, Recipe
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.shapes import Dims, evaluate, one_size, split_shape

_LAST_INDEX = 1e18
"""As a mark: the largest index that is allowed."""


@dataclass(frozen=True)
class IndexInput(ArrayInput):
    tag = "indices"

    shape: tuple[str, ...]
    below: str
    also: tuple[int, ...] = ()
    dtype: str = "int64"
    contiguous: bool = False
    optional: bool = False

    def sizes(self) -> Iterable[str]:
        return (*self.shape, self.below)

    def admits_dims(self, dims: Dims) -> bool:
        is_empty = 0 in self.shape_at(dims)
        return super().admits_dims(dims) and (is_empty or evaluate(self.below, dims) >= 1)

    def mutate(self, recipe: Recipe, context: DrawContext) -> Recipe:
        rng = context.rng
        if rng.random() < 0.35:
            pattern = rng.choice(("constant", "ramp", "integers", "normal"))
            return Recipe(recipe.layout, replace(recipe.values, pattern=pattern))
        value = rng.choice((0, _LAST_INDEX, *self.also, *self.also))
        mark = Mark(repr(float(value)), draw_box(context.shape, rng))
        return Recipe(recipe.layout, with_mark(recipe.values, mark))

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        from fuzzkern.inputs import build

        dims = context.case.dims
        below = evaluate(self.below, dims)
        return build.indices(recipe, self.shape_at(dims), below, self.also, self.dtype, context)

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
    return IndexInput(
        split_shape(shape), one_size(below), extra, dtype_name(dtype), contiguous, optional
    )
