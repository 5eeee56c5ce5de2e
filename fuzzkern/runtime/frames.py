"""Keeps Dynamo from compiling our hooks when they are called inside a `torch.compile` region."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame  # Unlike `torch._dynamo`, this costs nothing to import.

LEFT_OUT = "it is one of fuzzkern's hooks"
"""What Dynamo's error says if such a function breaks a graph that has to be whole."""

F = TypeVar("F", bound=Callable[..., object])


def uncompiled(function: F) -> F:
    """Dynamo leaves this function's frames alone, and those of all that it calls."""
    # What `torch.compiler.disable` sets, to break a graph at a call instead of inlining it.
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=LEFT_OUT)
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
