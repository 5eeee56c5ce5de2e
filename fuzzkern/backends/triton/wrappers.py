"""Looking inside the objects that Triton's decorators return."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from fuzzkern.model.trace import KernelId


def kernel_id(jit_function: Any) -> KernelId:
    return KernelId("triton", jit_function.__name__, jit_function.fn)


def kernel_function(kernel: object) -> FunctionType | None:
    """The Python function inside a jit, autotune or heuristics wrapper; otherwise None."""
    return jit.fn if (jit := jit_function(kernel)) is not None else None


def jit_function(kernel: object) -> Any:
    """The innermost wrapper, which `triton.jit` made; None for any other object."""
    return next((layer for layer in _layers(kernel) if isinstance(layer.fn, FunctionType)), None)


def config_constants(kernel: object) -> set[int]:
    """The integers that a kernel's autotune configs give to its parameters."""
    return {
        value
        for layer in _layers(kernel)
        for config in getattr(layer, "configs", ())
        for value in config.kwargs.values()
        if type(value) is int
    }


def _layers(obj: Any) -> Iterator[Any]:
    jit = sys.modules.get("triton.runtime.jit")
    # Not isinstance, which would wake lazy proxies by asking for their `__class__`.
    while jit and issubclass(type(obj), jit.KernelInterface) and hasattr(obj, "fn"):
        yield obj
        obj = obj.fn
