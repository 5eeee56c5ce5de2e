"""`fk.tensor` and `fk.gradient`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, DrawContext, Operand, interval
from fuzzkern.inputs.draw import vary_values
from fuzzkern.inputs.function import needs_of
from fuzzkern.model.case import Layout, Recipe
from fuzzkern.model.dtypes import FLOATS, dtype_name, is_float8
from fuzzkern.model.shapes import split_shape


class TensorInput(ArrayInput):
    tag, numeric = "tensor", True

    def check(self, name: str, dtypes: Collection[str]) -> None:
        """float8 has so few values that a range may lie between two of them, or beyond the last."""
        if self.range is None or self.transform:
            return
        for dtype in filter(is_float8, [self.dtype] if self.dtype else dtypes):
            if not self.admits(FLOATS[dtype].rounded_down(self.range[1])):
                raise HarnessError(
                    f"input {name!r} has range={self.range}, which holds no {dtype} value;"
                    " widen it, or give the input another dtype"
                )

    def mutate(self, recipe: Recipe, context: DrawContext) -> Recipe:
        return Recipe(recipe.layout, vary_values(recipe.values, self, context))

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
        return build.tensor(recipe, spec, self.dtype or case.dtype, shape, seed, context.device)


def tensor(
    shape: str,
    dtype: object = None,
    range: tuple[float, float] | None = None,
    finite: bool = False,
    contiguous: bool = False,
    optional: bool = False,
    transform: Callable[[Any], Any] | None = None,
    *,
    dead: Callable[..., Any] | None = None,
) -> TensorInput:
    """A tensor, in the case's working dtype unless `dtype` fixes one.

    `transform` maps the float64 values to new ones before they are rounded to the dtype. `dead`
    gives a mask of the elements that must not matter, from the dims and inputs that it names.
    """
    if transform is not None and not callable(transform):
        raise HarnessError(f"transform must be a function, not {transform!r}")
    return TensorInput(
        split_shape(shape),
        None if dtype is None else dtype_name(dtype),
        None if range is None else interval("range", range),
        finite,
        contiguous,
        optional,
        transform,
        dead=dead,
        has_dead=dead is not None,
        needs=() if dead is None else needs_of(dead, "dead"),
    )


def gradient(
    range: tuple[float, float] | None = None,
    finite: bool = False,
    contiguous: bool = False,
    transform: Callable[[Any], Any] | None = None,
) -> TensorInput:
    """Limits on the upstream gradients, for `target(upstream=...)`."""
    return tensor("", range=range, finite=finite, contiguous=contiguous, transform=transform)
