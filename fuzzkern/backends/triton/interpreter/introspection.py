"""Lets libraries inspect an interpreted kernel as they would a compiled one.

Wrappers such as FlagGems' look for the `JITFunction` under their decorators and read its source,
as their modules are imported.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
from typing import Any

import torch
from triton.runtime import interpreter
from triton.runtime.jit import JITCallable, JITFunction

from fuzzkern.backends.triton.interpreter.arguments import Signature
from fuzzkern.harness.loading import is_user_code

_is_user_code = functools.cache(is_user_code)


class InspectableFunction(interpreter.InterpretedFunction):
    """What `triton.jit` returns on a CPU. Only the user's code takes it for a `JITFunction`."""

    def __init__(self, fn: Any, **options: Any) -> None:
        super().__init__(fn, **options)
        self.__globals__, self.__module__ = fn.__globals__, fn.__module__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return JITFunction if _is_user_code(sys._getframe(1).f_code.co_filename) else type(self)

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @property
    def params(self) -> list[Any]:
        return list(Signature(self).params.values())

    @property
    def src(self) -> str:
        return JITCallable(self.fn).src

    @property
    def cache_key(self) -> str:
        return hashlib.sha256(f"{self.__module__}\n{self.src}".encode()).hexdigest()


def _wrap_triton(kernel: Any, /) -> Any:
    """Returns an interpreted kernel as it is, as torch 2.13 does. Torch 2.11 refuses it."""
    is_interpreted = isinstance(kernel, interpreter.InterpretedFunction)
    return kernel if is_interpreted else torch._library.triton.wrap_triton(kernel)


def install() -> None:
    if not hasattr(torch._library.triton, "_is_interpreted_triton_kernel"):
        torch.library.wrap_triton = _wrap_triton
    interpreter.InterpretedFunction = InspectableFunction
