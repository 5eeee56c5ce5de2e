"""What `fk.choice` and `fk.number` share: a harness's `where` can name them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from fuzzkern.inputs.base import BuildContext, InputType, R


class ScalarInput(InputType[R]):
    aspect, stored_in = "scalar", "scalars"

    @abstractmethod
    def value(self, recipe: R) -> Any:
        """The argument. It depends on nothing but the recipe."""

    @abstractmethod
    def candidates(self) -> Sequence[R]:
        """The recipes to try where the nominal one is ruled out. The nominal one comes first."""

    @abstractmethod
    def with_nominal(self, recipe: R) -> ScalarInput[R]:
        """The same declaration with another ordinary value."""

    def recipe_for(self, value: Any) -> Any:
        """The recipe that gives this value, if `allows` it."""
        return value

    def build(self, recipe: R, context: BuildContext) -> Any:
        return self.value(recipe)
