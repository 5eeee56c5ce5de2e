"""The base of the dispatch modes that run a reference. It tells its exceptions from ours."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from fuzzkern.harness.loading import is_user_code
from fuzzkern.model.blame import OwnFailure
from fuzzkern.runtime.modes import Mode

Dispatch = Callable[[Any, Any, tuple, dict], Any]
"""Has the signature of `__torch_dispatch__`, so that one mode can call the next directly."""


class OperatorRaised(Exception):
    """torch refused an operator that the reference called. Its cause is torch's error."""


class ReferenceMode(Mode):
    """Raises `OwnFailure` for any exception in `dispatch` but an `OperatorRaised`."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False  # Each operator of a compiled reference has to be seen.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return blamed(self.dispatch, func, args, kwargs or {})

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError


def blamed(handler: Callable[[Any, tuple, dict], Any], func: Any, args: tuple, kwargs: dict) -> Any:
    """Calls `handler`. An exception becomes `OwnFailure` unless the reference caused it."""
    try:
        return handler(func, args, kwargs)
    except OperatorRaised as refusal:
        assert refusal.__cause__ is not None
        raise refusal.__cause__ from None
    except Exception as error:
        if is_machine_error(error):
            raise
        raise OwnFailure(f"{type(error).__name__} while following {func}: {error}") from error


def run_operator(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Makes a call on the reference's behalf, so that an exception is the reference's."""
    try:
        return func(*args, **kwargs)
    except Exception as error:
        raise OperatorRaised from error


def is_machine_error(error: BaseException) -> bool:
    """Whether memory ran out or the device failed."""
    return isinstance(error, torch.AcceleratorError) or is_out_of_memory(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator found no room, or CUDA found none for a kernel's code."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    texts = ["can't allocate memory", "CUDA error: out of memory", "[CUDA]: out of memory"]
    texts += ["_STATUS_ALLOC_FAILED", "std::bad_alloc"]  # cuBLAS, cuDNN and C++.
    return isinstance(error, RuntimeError) and any(text in str(error) for text in texts)


def users_line() -> str:
    """`file:line` of the innermost running frame that is the user's."""
    frame = sys._getframe()
    while frame.f_back and not is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
