"""What a quantised tensor, its scales and its zero points share: numbers stored as codes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import recipe_aspects
from fuzzkern.inputs.base import BuildContext, InputType, Operand
from fuzzkern.inputs.code_formats import E2M1, E8M0, Packing
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.case import Case, Layout, Recipe
from fuzzkern.model.dtypes import FLOATS
from fuzzkern.model.shapes import Dims, evaluate

if TYPE_CHECKING:
    import torch

_DRAWN_AS = {"int4": "int8", "uint4": "uint8", E2M1: "float32", E8M0: "float32"}
_INTEGER_SPREAD = 4
"""Of an ordinary integer tensor."""


@dataclass(frozen=True, kw_only=True)
class CodedInput(TensorInput):
    """`shape` and `dtype` are those that the kernel gets. `range` bounds the decoded numbers."""

    element: str | None = None
    """The type of one code, or None for the working dtype."""
    unpacked: tuple[str, ...] = ()
    """The shape with one element for each code."""
    packing: Packing | None = None
    mean: float = 0.0
    spread: float = 1.0
    """With `mean`, what the recipe's standard normal values become."""
    column_major: bool = False

    @property
    def floating(self) -> bool:
        return False

    def check(self, name: str, dtypes: Collection[str]) -> None:
        if self.column_major and len(self.shape) < 2:
            raise HarnessError(f"input {name!r} has one dim or none, so it cannot be column_major")
        if self.column_major and self.dense:
            raise HarnessError(f"input {name!r} is column_major, so contiguous cannot name dims")
        super().check(name, dtypes)

    def allowed_layout(self, layout: Layout) -> Layout:
        return Layout(offset=layout.offset) if self.column_major else super().allowed_layout(layout)

    def sizes(self) -> Iterable[str]:
        return (*self.shape, *self.unpacked)

    def admits_dims(self, dims: Dims) -> bool:
        return super().admits_dims(dims) and not any(evaluate(r, dims) for r in self.remainders())

    def requirement(self) -> str:
        whole = " and ".join(f"{remainder} == 0" for remainder in self.remainders())
        return f"{whole}, so that its codes fill whole words" if whole else super().requirement()

    def remainders(self) -> Iterable[str]:
        return [self.packing.remainder(self.unpacked)] if self.packing else []

    def elements(self, dims: Dims) -> int:
        return super().elements(dims) * (len(self.packing.order) if self.packing else 1)

    def aspects(self, recipe: Recipe, case: Case) -> Iterable[str]:
        """A recipe's sizes are relative to `spread`, so they do not tell what is subnormal."""
        return recipe_aspects(recipe, self.shape_at(case.dims), "float64")

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        import torch

        from fuzzkern.inputs import build, codes

        case, layout, values = context.case, recipe.layout, recipe.values
        element = self.element or case.dtype
        drawn_as = _DRAWN_AS.get(element, element)
        if self.column_major:
            layout = replace(layout, order=(1,))
        if context.inplace:
            layout = replace(layout, broadcast=())
        values = replace(
            values,
            scale=values.scale * self.spread / (1 if drawn_as in FLOATS else _INTEGER_SPREAD),
            shift=values.shift * self.spread + self.mean,
            tied=(*values.tied, *layout.broadcast),
        )
        shape = tuple(evaluate(axis, case.dims) for axis in self.unpacked)
        seed = case.seed_for(context.name)
        numbers = build.tensor(Recipe(values=values), self, drawn_as, shape, seed, context.device)
        stored = codes.encoded(numbers.values, element, self.packing)
        stored = stored.to(getattr(torch, self.dtype or case.dtype))
        return Operand(stored, *self.placement(layout, tuple(stored.shape), case.dtype))

    def decoded(self, stored: torch.Tensor) -> torch.Tensor:
        from fuzzkern.inputs import codes

        return codes.decoded(stored, self.element or "", self.packing)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> InputType:
        spec: Any = super().from_fields(fields)
        return replace(spec, packing=spec.packing and Packing(*spec.packing))
