"""An int argument that is a size of the case, for a size that no tensor's shape gives."""

from collections.abc import Iterable
from dataclasses import dataclass

from fuzzkern.inputs.base import BuildContext, DrawContext, InputType
from fuzzkern.model.shapes import evaluate


@dataclass(frozen=True)
class SizeInput(InputType[None]):
    tag, stored_in = "size", None

    size: str

    def sizes(self) -> Iterable[str]:
        return (self.size,)

    def nominal(self) -> None:
        return None

    def mutate(self, recipe: None, context: DrawContext) -> None:
        return None

    def build(self, recipe: None, context: BuildContext) -> int:
        return evaluate(self.size, context.case.dims)
