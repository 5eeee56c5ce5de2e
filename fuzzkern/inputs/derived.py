"""`fk.derived`. It has no recipe: its value follows from the dims and the other inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fuzzkern.inputs import function as declared
from fuzzkern.inputs.base import BuildContext, DrawContext, InputType, Operand


@dataclass(frozen=True)
class DerivedInput(InputType[None]):
    tag, stored_in, local = "derived", None, ("function",)

    needs: tuple[str, ...] = ()
    function: Callable[..., Any] | None = None

    def nominal(self) -> None:
        return None

    def mutate(self, recipe: None, context: DrawContext) -> None:
        return None

    def build(self, recipe: None, context: BuildContext) -> Any:
        import torch

        assert self.function is not None
        value = declared.call(self.function, "derived", context)
        if not isinstance(value, torch.Tensor):
            return value
        tensor = value.detach()
        return Operand(tensor.to(context.device).contiguous(), tensor.stride())


def derived(function: Callable[..., Any]) -> DerivedInput:
    """A tensor or a Python value, computed from the dims and inputs that the function names."""
    return DerivedInput(declared.needs_of(function, "derived"), function)
