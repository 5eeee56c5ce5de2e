"""`fk.derived`. It has no recipe: its value follows from the dims and the other inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs import function as declared
from fuzzkern.inputs.base import BuildContext, DrawContext, InputType, Operand
from fuzzkern.model.dtypes import dtype_name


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
        assert self.function is not None
        return _argument(declared.call(self.function, "derived", context), context)


def _argument(value: Any, context: BuildContext) -> Any:
    """The function's result with operands for tensors. All else must be fit for a script."""
    import numpy as np
    import torch

    if isinstance(value, torch.Tensor):
        try:
            dtype_name(value.dtype)
        except HarnessError as error:
            raise HarnessError(f"the derived input {context.name!r}: {error}") from None
        like = Operand.like(value.detach())
        return replace(like, values=like.values.to(context.device))
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        # A named tuple, as `topk` returns, becomes a plain one.
        items = [_argument(item, context) for item in value]
        return items if isinstance(value, list) else tuple(items)
    value = value.item() if isinstance(value, np.generic) else value
    if not _is_literal(value):
        raise HarnessError(
            f"the derived input {context.name!r} is a {type(value).__name__}, which can be neither"
            " guarded nor exported; derive its tensors and numbers, and combine them in the kernel"
        )
    return value


def _is_literal(value: Any) -> bool:
    import torch

    if type(value) in (list, tuple, dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype, torch.Size)


def derived(function: Callable[..., Any]) -> DerivedInput:
    """A tensor or a Python value, computed from the dims and inputs that the function names."""
    return DerivedInput(declared.needs_of(function, "derived"), function)
