"""Binding `triton.language` to the interpreter's builder, once and for good."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

from fuzzkern.backends.triton.errors import forwarder, genuine
from fuzzkern.backends.triton.interpreter import classes, promises, reductions
from fuzzkern.backends.triton.interpreter.builder import semantic
from fuzzkern.backends.triton.interpreter.control import plain
from fuzzkern.backends.triton.interpreter.running import running
from fuzzkern.backends.triton.interpreter.tapes import taped

_OPERATORS = {
    f"__{side}{name}__"
    for side in ("", "r")
    for name in (*classes.ARITHMETIC, *classes.BITWISE, *classes.COMPARISONS)
}

# A tape sees only calls to the builder, and these compute without it.
_UNTAPED = ("reduce", "associative_scan", "_reduce_with_indices", *promises.BUILTINS)


def install() -> None:
    classes.install()
    bound: dict[FunctionType, Callable[..., Any]] = {}
    for owner in _namespaces():
        for name, member in list(vars(owner).items()):
            if _needs_semantic(member, owner):
                if member not in bound:
                    bound[member] = _bind(_REPLACEMENTS.get(name, member), name not in _UNTAPED)
                setattr(owner, name, bound[member])

    # The portable libdevice is a list of empty functions that the compiler swaps for CUDA's.
    for name in vars(libdevice).keys() & vars(cuda_libdevice).keys():
        if isinstance(getattr(libdevice, name), FunctionType):
            setattr(libdevice, name, getattr(cuda_libdevice, name))

    # Libraries define builtins of their own; `extern` goes through this as well.
    builtin = tl.core.builtin
    tl.core.builtin = lambda function: _bind(builtin(function), tape=False)


def _namespaces() -> Iterable[Any]:
    modules = [m for name, m in sys.modules.items() if name.startswith("triton.language")]
    # Triton loads each backend's extras twice, and only one copy is in `sys.modules`.
    modules += [value for value in vars(tl.extra).values() if isinstance(value, ModuleType)]
    types = [value for value in vars(tl.core).values() if isinstance(value, type)]
    return dict.fromkeys(modules + [t for t in types if issubclass(t, tl.core.base_value)])


def _needs_semantic(member: object, owner: object) -> bool:
    if not isinstance(member, FunctionType):
        return False
    if not (tl.core.is_builtin(member) or owner is tl.tensor):
        return False
    return "_semantic" in inspect.signature(member).parameters


def _bind(function: Callable[..., Any], tape: bool) -> Callable[..., Any]:
    @forwarder
    def direct(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs, _semantic=semantic)

    call = taped(function, function.__name__ in _OPERATORS) if tape else direct

    @functools.wraps(function)
    @forwarder
    def bound(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        if _semantic is not None:  # One builtin calling another.
            return function(*args, **kwargs, _semantic=_semantic)
        result = call(args, kwargs)
        running.trace.steps += result.type.steps if type(result) is tl.tensor else 1
        return result

    return bound


def _static_assert(cond: Any, msg: Any = "", **compiler: Any) -> None:
    if isinstance(cond, tl.tensor):
        raise genuine(NotImplementedError("Assertion condition is not known at compile-time"))
    if not cond:
        raise genuine(CompileTimeAssertionFailure(None, None, f"static_assert: {plain(msg)}"))


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "reduce": reductions.reduce,
    "associative_scan": reductions.associative_scan,
    "static_assert": _static_assert,
    "static_print": _ignore,
    **promises.BUILTINS,
    # These order one launch after another, which the interpreter does anyway.
    "gdc_wait": _ignore,
    "gdc_launch_dependents": _ignore,
}
