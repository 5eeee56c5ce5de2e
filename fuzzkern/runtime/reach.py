"""Finds a target's own code, and the constants in it, by following names from the kernel."""

from __future__ import annotations

import dis
import functools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.harness.calling import Caller
from fuzzkern.harness.loading import is_user_code
from fuzzkern.harness.target import Target
from fuzzkern.runtime.backend import kernel_source

_MAX_FUNCTIONS = 400
"""The nearest ones. Past that a library is mostly infrastructure."""
_MAX_ITEMS = 64


@dataclass
class Reach:
    functions: list[FunctionType] = field(default_factory=list)
    """Plain Python, to be instrumented. Triton kernels are not among them."""
    numbers: set[float] = field(default_factory=set)
    files: dict[str, None] = field(default_factory=dict)
    """The user's source files and extension modules, nearest first."""
    names_triton_kernels: bool = False
    kernels: list[FunctionType] = field(default_factory=list)
    """The Python functions of those kernels."""

    @property
    def asks_for_cuda(self) -> bool:
        """Whether any of the functions may behave differently without a GPU."""
        codes = [code for function in self.functions for code in nested_code(function.__code__)]
        words = (word for code in codes for word in (*code.co_names, *code.co_consts))
        return any(word in ("is_cuda", "is_cpu", "is_available", "cuda", "cpu") for word in words)

    @property
    def integers(self) -> list[int]:
        return sorted(int(n) for n in self.numbers if n == int(n) and 2 < n < 2**31)

    @property
    def reals(self) -> list[float]:
        return sorted(n for n in self.numbers if n)


def reach(kernel: Any) -> Reach:
    found = Reach()
    queue: deque[tuple[Any, frozenset[str]]] = deque([(kernel, frozenset())])
    seen: dict[int, Any] = {}
    while queue and len(found.functions) < _MAX_FUNCTIONS:
        thing, names = queue.popleft()
        if type(thing) in (int, float):
            found.numbers |= {thing} if abs(thing) < 1e300 and math.isfinite(thing) else set()
        elif isinstance(thing, ModuleType):
            # Only the attributes that the code which names this module could mean.
            if _is_user_module(thing) and seen.get(id(thing)) != names:
                seen[id(thing)] = names
                found.files[vars(thing)["__file__"]] = None
                queue.extend((vars(thing)[n], names) for n in sorted(names & vars(thing).keys()))
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            if source := kernel_source(thing):
                inner, constants = source
                found.names_triton_kernels = True
                found.kernels.append(inner)
                found.numbers.update(constants)
                found.files[inner.__code__.co_filename] = None
                queue.extend(_used_by(inner))
            elif isinstance(thing, FunctionType) and is_user_code(thing.__code__.co_filename):
                found.functions.append(thing)
                found.files[thing.__code__.co_filename] = None
                queue.extend(_used_by(thing))
            else:
                queue.extend((part, names) for part in _parts(thing))
    return found


def _used_by(function: FunctionType) -> Iterator[tuple[Any, frozenset[str]]]:
    codes = list(nested_code(function.__code__))
    names = frozenset(name for code in codes for name in code.co_names)
    steps = (step for code in codes for step in dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = [constant for code in codes for constant in code.co_consts]
    used += [function.__globals__[name] for name in sorted(loaded & function.__globals__.keys())]
    used += [function.__defaults__, function.__kwdefaults__, *_cells(function)]
    yield from ((thing, names) for thing in used)


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, tuple | list | frozenset | set | dict):
        items = [*thing, *thing.values()] if isinstance(thing, dict) else list(thing)
        return items[:_MAX_ITEMS]
    if isinstance(thing, Target):
        return [thing.kernel]
    if isinstance(thing, Caller):
        return [thing.function]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, FunctionType):
        # Instrumenting what torch.compile traces would break its graph.
        return [] if hasattr(thing, "_torchdynamo_orig_callable") else list(_cells(thing))
    if isinstance(thing, type):
        classes = (kind for kind in thing.__mro__ if _is_user_class(kind))
        return [member for kind in classes for member in vars(kind).values()]
    if isinstance(thing, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [thing.__wrapped__]
    if isinstance(thing, property | functools.cached_property):
        return [thing.fget if isinstance(thing, property) else thing.func]
    if type(thing).__name__ == "constexpr":
        return [thing.value]
    if isinstance(thing, torch.nn.Module) and not hasattr(thing, "_orig_mod"):
        return [type(thing), *thing.children()]
    return [type(thing)] if _is_user_class(type(thing)) else []


def _is_user_module(module: ModuleType) -> bool:
    return is_user_code(vars(module).get("__file__") or "")


def _is_user_class(kind: type) -> bool:
    return (module := sys.modules.get(kind.__module__)) is not None and _is_user_module(module)
