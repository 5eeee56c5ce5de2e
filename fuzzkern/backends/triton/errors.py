"""Telling a kernel's errors from the interpreter's limits."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TypeVar

from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.trace import AdapterFailed, Unrunnable, is_device_trouble

E = TypeVar("E", bound=BaseException)
F = TypeVar("F", bound=Callable[..., object])

_ADAPTER = os.path.dirname(__file__) + os.sep
_LAUNCH = os.path.join(_ADAPTER, "interpreter", "launch.py")

_NEEDS_A_GPU = re.compile(
    "0 active drivers|not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available"
    "|Expected a cuda device|Cannot (initialize|re-initialize) CUDA|libcuda.so"
    "|with arguments from the 'CUDA' backend"
)
_TESTS_THE_DEVICE = re.compile(r"\bis_cuda\b|cuda\.is_available|device\.type\b.*cuda")

# The compiler wraps constants and tuples in classes of its own; here they are plain Python.
_WRAPPER_ATTRIBUTES = ("value", "values", "type")

_OUR_BUG = "fuzzkern's adapter for Triton failed"
_HOOKS = tuple(
    _ADAPTER + name
    for name in (
        "autotune.py",
        "cache.py",
        "compiled.py",
        "specialisation.py",
        f"instrument{os.sep}",
    )
)

_forwarders: set[CodeType] = set()


class NotCompiled:
    """What an interpreted launch returns in place of a compiled kernel."""


def genuine(error: E) -> E:
    """Mark an error that the adapter raises because compiled code would fail too."""
    vars(error)["fuzzkern_genuine"] = True
    return error


def is_genuine(error: BaseException) -> bool:
    return bool(vars(error).get("fuzzkern_genuine"))


def forwarder(function: F) -> F:
    """Mark a function that only passes a call on, so that wrong arguments are the caller's."""
    _forwarders.add(function.__code__)
    return function


@contextlib.contextmanager
def hook_code() -> Iterator[None]:
    """An exception in the block is ours, unless memory ran out or the device was lost."""
    try:
        yield
    except Exception as error:
        if is_device_trouble(error):
            raise
        raise OwnFailure(f"{type(error).__name__}: {error}") from error


def explain(error: BaseException) -> BaseException:
    """The root cause of `error`, or an `Unrunnable` if the kernel is not to blame for it."""
    error = _root_cause(error)
    if isinstance(error, Unrunnable) or not isinstance(error, Exception):
        return error
    reason = _limit(error)
    if reason is None:
        return error
    kind = AdapterFailed if reason == _OUR_BUG else Unrunnable
    limit = kind(f"{reason} ({type(error).__name__}: {error})")
    limit.__cause__ = error
    return limit.with_traceback(error.__traceback__)


def _root_cause(error: BaseException) -> BaseException:
    while (cause := error.__cause__) is not None:
        # A CompilationError holds the kernel's source, so only an inner one may replace it.
        nested = _is_a(error, "CompilationError") and _is_a(cause, "CompilationError")
        if not (nested or _is_a(error, "InterpreterError") or isinstance(cause, Unrunnable)):
            break
        error = cause
    return error


def _is_a(obj: object, *names: str) -> bool:
    """By name, so that explaining a PyTorch kernel's error does not import Triton."""
    return any(base.__name__ in names for base in type(obj).__mro__)


def _limit(error: Exception) -> str | None:
    if is_genuine(error):
        return None
    frames = [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code not in _forwarders
    ]
    if _NEEDS_A_GPU.search(str(error)) or _rejects_the_cpu(error, frames):
        return "the kernel's library needs a GPU"

    interpreted = any(code.co_filename == _LAUNCH for code, _ in frames)
    if isinstance(error, AttributeError):
        if _is_a(error.obj, "InterpretedFunction", "NotCompiled"):
            return "the kernel's library needs a compiled kernel"
        if getattr(error.obj, "__name__", None) == "torch.cpu":
            return "the kernel's library needs a GPU"
        if interpreted and getattr(error.obj, "__triton_aggregate__", False):
            return "the interpreter lacks the methods of aggregates"
        if interpreted and error.name in _WRAPPER_ATTRIBUTES and error.obj is not None:
            return "the interpreter holds constants as plain Python values"
    in_a_hook = _raised_by_a_hook(error)
    if in_a_hook or (interpreted and _raised_by_interpreter(frames)):
        return None if _is_the_machines(error) else _OUR_BUG
    return None


def _raised_by_a_hook(error: Exception) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(codes) and codes[-1].co_filename.startswith(_HOOKS) and codes[-1] not in _forwarders


def _is_the_machines(error: Exception) -> bool:
    """Whether the machine caused it, as with `tl.device_print` on a full disk."""
    return isinstance(error, OSError) or is_device_trouble(error)


def _rejects_the_cpu(error: Exception, frames: list[tuple[CodeType, int]]) -> bool:
    """Whether host code, given the interpreter's CPU tensors, failed in a test of the device."""
    if not frames or os.environ.get("TRITON_INTERPRET") != "1":
        return False
    code, line = frames[-1]
    if isinstance(error, UnboundLocalError):  # `if device == "cuda": ...` with no `else`.
        return "cuda" in code.co_consts
    source = linecache.getline(code.co_filename, line).strip()
    if source.startswith("raise "):
        source = linecache.getline(code.co_filename, line - 1)
    elif not isinstance(error, AssertionError):
        return False
    return bool(_TESTS_THE_DEVICE.search(source))


def _raised_by_interpreter(frames: list[tuple[CodeType, int]]) -> bool:
    """Whether our code raised it. What Triton's language checks raise, a GPU run raises too."""
    for code, _ in reversed(frames):
        if f"{os.sep}numpy{os.sep}" not in code.co_filename:
            return code.co_filename.startswith(_ADAPTER)
    return False
