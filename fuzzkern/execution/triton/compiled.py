"""Hooks round compiled launches: compile time, launch counts and hardware limits."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

from triton.compiler.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from fuzzkern.execution.trace import Overrun
from fuzzkern.execution.triton.current import current_trace
from fuzzkern.execution.triton.grid import checked_grid

_RESOURCES: dict[str, Literal["shared", "tmem", "threads", "registers"]] = {
    "shared memory": "shared",
    "tensor memory": "tmem",
    "threads": "threads",
}

# `triton.runtime.driver` as an attribute is an object that hides the module of that name.
driver_module: Any = importlib.import_module("triton.runtime.driver")

_clock_stopped = False


def install() -> None:
    # Creating the driver and loading a kernel both run a C compiler on a cold cache.
    driver_module._create_driver = _untimed(driver_module._create_driver)
    JITFunction.create_binder = _untimed(JITFunction.create_binder)
    JITFunction._do_compile = _untimed(JITFunction._do_compile)
    CompiledKernel._init_handles = _untimed_first_load(CompiledKernel._init_handles)
    JITFunction.run = _traced(JITFunction.run)


def _untimed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def untimed(*args: Any, **kwargs: Any) -> Any:
        global _clock_stopped
        if _clock_stopped:
            return function(*args, **kwargs)
        trace = current_trace()
        trace.compiling(True)
        _clock_stopped = True
        try:
            return function(*args, **kwargs)
        finally:
            _clock_stopped = False
            trace.compiling(False)

    return untimed


def _untimed_first_load(load: Callable[[Any], None]) -> Callable[[Any], None]:
    untimed = _untimed(load)

    # Triton calls this on every launch, and restarting the clock each time would hide a hang.
    @functools.wraps(load)
    def load_once(kernel: Any) -> None:
        if kernel.module is None:
            untimed(kernel)

    return load_once


def _traced(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def traced(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return run(self, *args, grid=grid, warmup=True, **kwargs)
        trace = current_trace()

        def checked(arguments: dict[str, Any]) -> Any:
            return checked_grid(grid(arguments) if callable(grid) else grid, self.__name__, trace)

        try:
            kernel = run(self, *args, grid=checked, warmup=False, **kwargs)
        except OutOfResources as error:
            resource = _RESOURCES.get(error.name, "registers")
            overrun = Overrun(resource, self.__name__, error.required, error.limit)
            trace.overrun = trace.overrun or overrun
            raise
        trace.launches += 1
        return kernel

    return traced
