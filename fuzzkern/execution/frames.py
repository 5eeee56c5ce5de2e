"""Keeps Dynamo from compiling our hooks when they are called inside a `torch.compile` region."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame  # Unlike `torch._dynamo`, this costs nothing to import.

F = TypeVar("F", bound=Callable[..., object])


def uncompiled(function: F) -> F:
    """Dynamo leaves this function's frames alone, and those of all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
