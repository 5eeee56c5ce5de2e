"""`fk.indices`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs import garbage
from fuzzkern.inputs.array import ArrayInput, layout_fields
from fuzzkern.inputs.base import BuildContext, DrawContext, Operand
from fuzzkern.inputs.draw import draw_box, draw_mask, with_mark
from fuzzkern.inputs.function import needs_of
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values
from fuzzkern.model.dtypes import INTEGERS, dtype_name
from fuzzkern.model.shapes import Dims, evaluate, one_size, split_shape

_LAST_INDEX = 1e18
"""As a mark: the largest index that is allowed."""
_PADDED_SHARE = 0.4
"""Of fresh cases, for unique indices with `also`: real batches are padded as a rule."""


@dataclass(frozen=True, kw_only=True)
class IndexInput(ArrayInput):
    tag = "indices"

    below: str
    also: tuple[int, ...] = ()
    unique: tuple[str, ...] = ()
    """The trailing axes within which no index repeats."""

    def sizes(self) -> Iterable[str]:
        return (*self.shape, self.below)

    def check(self, name: str, dtypes: Collection[str]) -> None:
        super().check(name, dtypes)
        self.check_trailing(name, "unique", self.unique)
        if not self.unique:
            return
        if self.dtype not in INTEGERS:
            raise HarnessError(f"input {name!r} holds unique indices, which cannot be {self.dtype}")
        least, most = INTEGERS[self.dtype]
        if outside := [value for value in self.also if not least <= value <= most]:
            raise HarnessError(f"input {name!r} is {self.dtype}, which cannot hold {outside[0]}")

    def admits_dims(self, dims: Dims) -> bool:
        shape = self.shape_at(dims)
        if (shortest := min(shape, default=1)) <= 0:
            return shortest == 0
        return self._distinct(shape) <= evaluate(self.below, dims) <= self._most_values

    def requirement(self) -> str:
        if not self.unique:
            return f"{self.below} to be from 1 to {self._most_values:,}, as it is {self.dtype}"
        count = " * ".join(axis if axis.isalnum() else f"({axis})" for axis in self.unique)
        return f"{count} unique {self.dtype} indices, and there are fewer values below {self.below}"

    def _distinct(self, shape: tuple[int, ...]) -> int:
        """How many different indices a tensor that is not empty needs."""
        return math.prod(shape[len(shape) - len(self.unique) :])

    @property
    def _most_values(self) -> float:
        return INTEGERS[self.dtype][1] + 1 if self.dtype in INTEGERS else math.inf

    def allowed_layout(self, layout: Layout) -> Layout:
        repeatable = tuple(axis for axis in layout.broadcast if axis >= len(self.unique))
        return super().allowed_layout(replace(layout, broadcast=repeatable))

    def first_recipe(self, context: DrawContext) -> Recipe:
        rng = context.rng
        if not (self.unique and self.also and rng.random() < _PADDED_SHARE):
            return self.nominal()
        padding = Mark(repr(float(rng.choice(self.also))), draw_mask(context.shape, rng))
        return Recipe(values=Values(marks=(padding,)))

    def mutate(self, recipe: Recipe, context: DrawContext) -> Recipe:
        rng, values = context.rng, recipe.values
        if rng.random() < 0.35:
            values = replace(values, pattern=rng.choice(("constant", "ramp", "integers", "normal")))
            if self.unique:  # A negative scale counts down from the last index.
                values = replace(values, scale=rng.choice((1.0, -1.0)))
            return replace(recipe, values=values)
        value = rng.choice((0, _LAST_INDEX, *self.also, *self.also))
        mark = Mark(repr(float(value)), draw_box(context.shape, rng))
        return replace(recipe, values=with_mark(values, mark))

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        import torch

        from fuzzkern.inputs import index_values
        from fuzzkern.inputs.build import distinct_shape, write_mark

        case, device, axes = context.case, context.device, len(self.unique)
        dtype, below = self.dtype or case.dtype, evaluate(self.below, case.dims)
        shape, seed = self.shape_at(case.dims), case.seed_for(context.name)
        strides, offset = self.placement(recipe.layout, shape, dtype)
        drawn = distinct_shape(strides, shape, recipe.values)
        if axes:
            drawn = drawn[:-axes] + shape[-axes:]
            values = index_values.distinct(recipe.values, drawn, axes, below, seed, device)
            for mark in recipe.values.marks:
                if (index := index_values.marked_index(mark, below, self.also)) in self.also:
                    write_mark(values, mark, index)
                else:
                    values = index_values.swap_in(values, mark, index, axes)
        else:
            values = index_values.repeating(recipe.values, drawn, below, self.also, seed, device)
        return Operand(values.to(getattr(torch, dtype)).expand(shape), strides, offset)

    def misfit(self, name: str, recipe: Recipe | None) -> str | None:
        for mark in recipe.values.marks if isinstance(recipe, Recipe) else ():
            if not mark.is_finite:
                return f"{name} holds indices, and cannot be marked with {mark.value}"
        return super().misfit(name, recipe)

    def reduce(self, recipe: Recipe) -> Iterable[Recipe]:
        """A smaller number in place of padding would be another kind of index."""

        def padding(of: Recipe) -> list[str]:
            return [mark.value for mark in of.values.marks if float(mark.value) in self.also]

        return (option for option in super().reduce(recipe) if padding(option) == padding(recipe))

    def describe(self, name: str, recipe: Recipe, aspect: str, case: Case) -> str:
        if aspect == garbage.ASPECT:
            return garbage.describe(name, case)
        if aspect != "values":
            return super().describe(name, recipe, aspect, case)
        words = ", ".join(self._words(recipe.values, evaluate(self.below, case.dims)))
        return f"{name} {words}" if words else super().describe(name, recipe, aspect, case)

    def _words(self, values: Values, below: int) -> Iterator[str]:
        orders = {
            "constant": "consecutive" if self.unique else "all equal",
            "ramp": "consecutive",
            "integers": "crowded into a few values",
        }
        if values.pattern in orders:
            yield orders[values.pattern]
        if self.unique and values.scale < 0:
            yield "counted down from the last index"
        if values.tied:
            yield "repeating along an axis"
        for mark in values.marks:
            index = int(float(mark.value))
            padding = index in self.also
            what = f"the last index, {below - 1}" if index >= below - 1 else str(max(index, 0))
            what = str(index) if padding else what
            if self.unique and not padding:
                yield f"holding {what}"
            elif mark.box:
                run = any(span is None or span[1] != 1 for span in mark.box)
                yield f"holding {'a run of ' * run}{what}"
            else:
                yield f"all {what}"

    def forced_by_shape(self, name: str, recipe: Recipe, case: Case) -> str | None:
        repeats = not self.unique and self.elements(case.dims) > evaluate(self.below, case.dims)
        return f"{name} has repeats" if repeats else super().forced_by_shape(name, recipe, case)


def indices(
    shape: str,
    below: str | int,
    also: Iterable[int] = (),
    dtype: object = "int64",
    contiguous: bool | str = False,
    optional: bool = False,
    *,
    unique: bool | str = False,
    align: int | None = None,
    dead: Callable[..., Any] | None = None,
) -> IndexInput:
    """Integers in `[0, below)`, plus the values in `also`.

    With `unique=True` only those in `also` repeat. `unique="K"` asks that of each row along these
    trailing dims. The other arguments are those of `tensor`.
    """
    extra = tuple(also) if isinstance(also, Iterable) else (also,)
    if not all(isinstance(value, int) for value in extra):
        raise HarnessError(f"also must be a list of integers, not {also!r}")
    axes = split_shape(shape)
    return IndexInput(
        axes,
        dtype_name(dtype),
        optional=optional,
        dead=dead,
        has_dead=dead is not None,
        needs=() if dead is None else needs_of(dead, "dead"),
        below=one_size(below),
        also=extra,
        unique=axes[: len(axes) * unique] if isinstance(unique, bool) else split_shape(unique),
        **layout_fields(axes, contiguous, align),
    )
