"""Hooks round compiled launches: compile time, hardware limits, features and probes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from triton.compiler.compiler import CompiledKernel
from triton.runtime import build
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from fuzzkern.backends.triton import builds, cache, specialisation
from fuzzkern.backends.triton.errors import forwarder, hook_code
from fuzzkern.backends.triton.grid import EMPTY, checked_grid
from fuzzkern.backends.triton.instrument.kernel import compile_both, give_up
from fuzzkern.backends.triton.instrument.launch import launch_instrumented
from fuzzkern.backends.triton.wrappers import kernel_id
from fuzzkern.model.trace import Fault, Launch, Mode, Overrun, Trace
from fuzzkern.runtime.backend import current_trace
from fuzzkern.runtime.frames import uncompiled
from fuzzkern.runtime.timing import untimed

_RESOURCES: dict[str, Literal["shared", "tmem", "threads", "registers"]] = {
    "shared memory": "shared",
    "tensor memory": "tmem",
    "threads": "threads",
}

# `triton.runtime.driver` as an attribute is an object that hides the module of that name.
driver_module: Any = importlib.import_module("triton.runtime.driver")


def install() -> None:
    # Creating the driver and loading a kernel both run a C compiler on a cold cache.
    driver_module._create_driver = untimed(driver_module._create_driver)
    JITFunction.create_binder = untimed(JITFunction.create_binder)
    JITFunction._do_compile = untimed(_through_our_cache(JITFunction._do_compile))
    CompiledKernel._init_handles = _untimed_first_load(CompiledKernel._init_handles)
    JITFunction.run = _traced(JITFunction.run)
    build._build = _quick_launchers(build._build)
    cache.steady_keys()


def _quick_launchers(run_cc: Callable[..., str]) -> Callable[..., str]:
    """Triton 3.6 builds a launcher in C for each signature, and -O3 doubles the time that takes."""

    @functools.wraps(run_cc)
    def quick(name: str, *args: Any, **kwargs: Any) -> str:
        if name == "__triton_launcher" and len(args) == 6:
            args = (*args[:-1], [*args[-1], "-O1"])
        return run_cc(name, *args, **kwargs)

    return quick


def _untimed_first_load(load: Callable[[Any], None]) -> Callable[[Any], None]:
    paused = untimed(load)

    # Triton calls this on every launch, and restarting the clock each time would hide a hang.
    @functools.wraps(load)
    def load_once(kernel: Any) -> None:
        if kernel.module is None:
            paused(kernel)

    return load_once


def _through_our_cache(do_compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(do_compile)
    def compile(function: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        function.compile = compile_both if current_trace().probed else cache.compile
        with builds.describing_refusal(), cache.remembering_refusal((function, key)):
            return do_compile(function, key, *args, **kwargs)

    return compile


def _traced(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    @uncompiled
    def traced(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return run(self, *args, grid=grid, warmup=True, **kwargs)
        trace, name = current_trace(), self.__name__
        values: dict[str, Any] = {}
        size = EMPTY

        # With probes, an empty launch of the plain kernel first compiles, loads and checks it.
        # So errors and skipped configs are the kernel's own, and so is what the caller gets back.
        @forwarder
        def checked(arguments: dict[str, Any]) -> Any:
            nonlocal values, size
            values = arguments
            size = checked_grid(grid(arguments) if callable(grid) else grid, name, trace)
            return EMPTY if trace.probed else size

        if trace.blocking:
            torch.cuda.synchronize()  # An earlier operator's fault is not this kernel's.
        earlier = len(trace.launched)
        try:
            kernel = run(self, *args, grid=checked, warmup=False, **kwargs)
        except OutOfResources as error:
            resource = _RESOURCES.get(error.name, "registers")
            trace.overrun = trace.overrun or Overrun(resource, name, error.required, error.limit)
            raise
        if kernel is None:  # A cache hook declined to compile it.
            return None
        why_plain = "not probed"
        if trace.probed:
            with builds.describing_refusal():
                why_plain = launch_instrumented(kernel, size, [*values.values()], trace)
        with hook_code():
            _record(trace, self, kernel, values, why_plain, trace.launched[earlier:])
        if trace.blocking:
            _wait(trace, self, kernel, instrumented=not why_plain)
        return kernel

    return traced


def _wait(trace: Trace, function: Any, kernel: Any, instrumented: bool) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if trace.fault and trace.fault.instrumented:  # By probes in its PTX.
            raise
        code = function.fn.__code__
        location = f"{code.co_filename}:{code.co_firstlineno}"
        trace.fault = Fault(function.__name__, location, instrumented)
        if instrumented:
            give_up(kernel, "with probes it faulted the device")
        raise


def _record(
    trace: Trace,
    function: Any,
    kernel: Any,
    values: dict[str, Any],
    why_plain: str,
    meanwhile: Sequence[Launch] = (),
) -> None:
    """`meanwhile` has the launch already if another backend has put probes in its PTX."""
    if not hasattr(kernel, "fuzzkern_features"):
        name = function.__name__
        kernel.fuzzkern_features = specialisation.features(name, function.params, values)
        kernel.fuzzkern_tf32 = ".tf32" in kernel.asm.get("ptx", "")
    trace.used_tf32 |= kernel.fuzzkern_tf32
    mode = Mode.PLAIN if why_plain else Mode.INSTRUMENTED
    is_recorded = any(each.count and each.mode is Mode.INSTRUMENTED for each in meanwhile)
    features, count = kernel.fuzzkern_features, int(not is_recorded)
    trace.record(Launch(kernel_id(function), mode, features, note=why_plain, count=count))
