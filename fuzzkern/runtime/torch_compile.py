"""The adapter for `torch.compile`'s private API: what a kernel's call runs is the compiled code.

Left alone, Dynamo runs the eager code after eight recompiles, which a fuzzer reaches at once.
Nothing here imports Dynamo. It is patched if the harness imports it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fuzzkern.model.blame import own_code
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.failures import causes
from fuzzkern.runtime.frames import LEFT_OUT, uncompiled
from fuzzkern.runtime.imports import after_import
from fuzzkern.runtime.timing import stopped_clock

_MOST_GRAPHS = 64
"""Each one holds memory, and has guards to check at every call. Past this many they are dropped."""
_EAGER_STANCES = ("force_eager", "eager_on_recompile")
_NO_TOOLCHAIN = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton")
_INDUCTOR_TUNING = ("precompile", "autotune_to_one_config", "coordinate_descent_tuning")


@dataclass
class _State:
    in_kernel: bool = False
    graphs: int = 0
    """Compiled since Dynamo was last reset."""
    gave_up: bool = False
    """Outside a kernel's call, Dynamo may have marked a function to run eagerly for good."""
    originals: dict[FunctionType, CodeType] = field(default_factory=dict)
    """The code of each function before it was instrumented for coverage."""
    set_aside: dict[FunctionType, CodeType] = field(default_factory=dict)
    """Instrumented code, from the first compiled call until the kernel's call ends."""


_state = _State()


@functools.cache
def install() -> None:
    """Call it before the harness is imported."""
    # Or else each worker starts a pool of as many compiling processes as there are cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    _state.gave_up = "torch._dynamo" in sys.modules
    after_import("torch._dynamo", _patch_dynamo)
    after_import("torch._inductor.runtime.triton_heuristics", _patch_inductor)


def instrumentable(functions: Iterable[FunctionType]) -> list[FunctionType]:
    """Those whose code may be replaced, for coverage. Dynamo will be shown their first code.

    A function that calls `torch.compile` is left out, since it may compile one nested in it.
    """
    chosen = [function for function in functions if not _calls_compile(function.__code__)]
    _state.originals = {function: function.__code__ for function in chosen} | _state.originals
    return chosen


def _calls_compile(code: CodeType) -> bool:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "compile" in code.co_names or any(map(_calls_compile, nested))


def forget_if_due() -> None:
    """Only between cases: another graph may round otherwise, and a repeat has to be the same."""
    if _state.graphs < _MOST_GRAPHS and not _state.gave_up:
        return
    _state.graphs, _state.gave_up = 0, False
    torch.compiler.reset()
    if inductor := sys.modules.get("torch._inductor.utils"):
        inductor.clear_caches()  # Those in memory.


@contextlib.contextmanager
def staying_compiled() -> Iterator[None]:
    """In the block a compiled function runs compiled, or raises Unrunnable."""
    outer, _state.in_kernel = _state.in_kernel, True
    try:
        yield
    finally:
        _state.in_kernel = outer
        while _state.set_aside:
            function, code = _state.set_aside.popitem()
            function.__code__ = code


@own_code()
def _patch_dynamo(dynamo: Any) -> None:
    convert, frames, handler = dynamo.convert_frame, dynamo.eval_frame, dynamo.callback_handler
    convert.exceeds_recompile_limit = _without_limit(convert.exceeds_recompile_limit)
    convert._compile = _checked_compile(convert._compile, dynamo)
    frames._callback_from_stance = _checked_entry(frames._callback_from_stance, dynamo)
    frames._NullDecorator.__call__ = _checked_disabling(frames._NullDecorator.__call__)
    handler.install_callbacks = _untimed_phases(handler.install_callbacks)


@own_code()
def _patch_inductor(heuristics: Any) -> None:
    """Its GPU kernels are compiled and timed at their first launch."""
    for name in _INDUCTOR_TUNING:
        method = getattr(heuristics.CachingAutotuner, name)
        setattr(heuristics.CachingAutotuner, name, _compilers_work()(method))


@contextlib.contextmanager
def _compilers_work() -> Iterator[None]:
    """Off the hang clock, and with ordinary memory in place of guarded."""
    if not _state.in_kernel:
        yield
        return
    with stopped_clock(), _disable_current_modes():
        yield


def _untimed_phases(announce: Callable[..., Any]) -> Callable[..., Any]:
    """Compiling a backward pass at its first call, and recording a CUDA graph."""

    @contextlib.contextmanager
    def announced(*args: Any, **kwargs: Any) -> Iterator[None]:
        with _compilers_work(), announce(*args, **kwargs):
            yield

    return announced


def _without_limit(exceeds: Callable[..., tuple[bool, str]]) -> Callable[..., tuple[bool, str]]:
    def exceeds_outside_kernels(*args: Any, **kwargs: Any) -> tuple[bool, str]:
        return (False, "") if _state.in_kernel else exceeds(*args, **kwargs)

    return exceeds_outside_kernels


def _checked_compile(compile_frame: Callable[..., Any], dynamo: Any) -> Callable[..., Any]:
    @functools.wraps(compile_frame)
    def checked(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        _state.graphs += 1
        if not _state.in_kernel:
            try:
                return compile_frame(code, *args, **kwargs)
            except Exception:
                _state.gave_up = True
                raise
        if "_trace_branch" in code.co_names:
            raise Unrunnable(f"torch.compile cannot trace {code.co_name} with coverage in it")
        try:
            with stopped_clock():
                return compile_frame(code, *args, **kwargs)
        except Exception as error:
            if reason := _why_not_compiled(error, dynamo):
                first_lines = " ".join(str(error).split())[:300]
                raise Unrunnable(f"{reason}: {type(error).__name__}: {first_lines}") from None
            raise

    return checked


def _why_not_compiled(error: Exception, dynamo: Any) -> str | None:
    """None for an error that reaches the caller, or breaks the graph, in production too."""
    if any(type(cause).__name__ in _NO_TOOLCHAIN for cause in causes(error)):
        return "torch.compile lacks a compiler on this machine"
    if LEFT_OUT in str(error):
        return "torch.compile needs a GPU to put a Triton kernel in its graph"
    if isinstance(error, dynamo.exc.Unsupported | dynamo.exc.UserError):
        return None
    if dynamo.config.suppress_errors:
        return "torch.compile failed, and `suppress_errors` would run the eager code"
    return None


def _checked_entry(choose: Callable[[Any], Any], dynamo: Any) -> Callable[[Any], Any]:
    """Dynamo chooses its callback at each call of a compiled function."""

    @uncompiled
    def checked(callback: Any) -> Any:
        if not callback:
            return choose(callback)
        stance = dynamo.eval_frame._stance.stance
        if dynamo.config.disable or stance in _EAGER_STANCES:
            if _state.in_kernel:
                how = "TORCH_COMPILE_DISABLE" if dynamo.config.disable else f"the stance {stance}"
                raise Unrunnable(f"torch.compile is turned off by {how}")
            _state.gave_up = True
        if _state.in_kernel and not _state.set_aside:
            for function, code in _state.originals.items():
                _state.set_aside[function], function.__code__ = function.__code__, code
        return choose(callback)

    return checked


def _checked_disabling(decorate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """With TORCHDYNAMO_DISABLE set, `torch.compile` returns what it was given."""

    def refuse(*_: Any) -> None:
        if _state.in_kernel:
            raise Unrunnable("torch.compile is turned off by TORCHDYNAMO_DISABLE")

    def checked(decorator: Any, given: Any) -> Any:
        if os.environ.get("TORCHDYNAMO_DISABLE") != "1":
            return decorate(decorator, given)
        if isinstance(given, torch.nn.Module):
            given.register_forward_pre_hook(refuse)
            return given

        @functools.wraps(given)
        def eager(*args: Any, **kwargs: Any) -> Any:
            refuse()
            return given(*args, **kwargs)

        return eager

    return checked
