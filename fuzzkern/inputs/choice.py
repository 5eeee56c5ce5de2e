"""`fk.choice`. Its recipe is a label, which stands for a value that JSON may not hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import DrawContext
from fuzzkern.inputs.scalar import ScalarInput
from fuzzkern.model.case import Scalar


@dataclass(frozen=True)
class ChoiceInput(ScalarInput[Scalar]):
    tag, local = "choice", ("values",)

    labels: tuple[Scalar, ...]
    values: tuple[Any, ...] = ()
    ordinary: int = 0
    """The position of the nominal label."""

    def position(self, label: Scalar) -> int | None:
        """The label's index, or None. True, 1 and 1.0 are three different choices."""
        same = (type(known) is type(label) and known == label for known in self.labels)
        return next((index for index, found in enumerate(same) if found), None)

    def nominal(self) -> Scalar:
        return self.labels[self.ordinary]

    def candidates(self) -> Sequence[Scalar]:
        return (*self.labels[self.ordinary :], *self.labels[: self.ordinary])

    def with_nominal(self, recipe: Scalar) -> ChoiceInput:
        return replace(self, ordinary=self.position(recipe) or 0)

    def recipe_for(self, value: Any) -> Scalar:
        pairs = zip(self.labels, self.values, strict=True)
        return next((label for label, known in pairs if known is value), value)

    def mutate(self, recipe: Scalar, context: DrawContext) -> Scalar:
        return context.rng.choice(self.labels)

    def value(self, recipe: Scalar) -> Any:
        return self.values[self.position(recipe) or 0]

    def allows(self, recipe: Scalar) -> bool:
        return self.position(recipe) is not None

    def literal(self, recipe: Scalar, argument: Any) -> str:
        return repr(recipe)

    def from_literal(self, value: Any) -> Any:
        return value if (position := self.position(value)) is None else self.values[position]


def choice(*values: Any) -> ChoiceInput:
    """One of the values. The first is the ordinary one."""
    if not values:
        raise HarnessError("choice needs at least one value")
    return ChoiceInput(tuple(_label(value, index) for index, value in enumerate(values)), values)


def _label(value: Any, index: int) -> Scalar:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    # An address would differ in the next process.
    return f"choice {index}" if " at 0x" in repr(value) else repr(value)
