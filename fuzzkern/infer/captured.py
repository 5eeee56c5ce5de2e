"""Finds what a function holds besides its arguments: modules, tensors and sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.infer.inference import NOT_A_SIZE

_DEPTH = 4
_MOST_ITEMS = 256


def captured(thing: Any, name: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """The thing, and what its closure, its bound arguments and its attributes hold, with names."""
    yield name, thing
    if depth and not isinstance(thing, torch.Tensor | type | ModuleType):
        for label, part in list(_parts(thing, name))[:_MOST_ITEMS]:
            if not isinstance(part, FunctionType) or "<" in part.__qualname__:
                yield from captured(part, label, depth - 1)


def _parts(thing: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, FunctionType):
        code = thing.__code__
        for label, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                yield label, cell.cell_contents
        is_glue = "<" in thing.__qualname__
        for label in {label for inner in nested_code(code) for label in inner.co_names}:
            value = thing.__globals__.get(label)
            # A global number in a library's function is its tile size, and not the caller's shape.
            if isinstance(value, torch.Tensor | torch.nn.Module) or (
                is_glue and type(value) is int
            ):
                yield label, value
        if is_glue:
            yield from ((p.name, p.default) for p in inspect.signature(thing).parameters.values())
    elif isinstance(thing, functools.partial):
        yield from (*thing.keywords.items(), (name, thing.args), (name, thing.func))
    elif isinstance(thing, MethodType):
        yield name, thing.__self__
    elif isinstance(thing, dict):
        yield from ((str(key), value) for key, value in thing.items())
    elif isinstance(thing, list | tuple):
        yield from ((name, item) for item in thing)
    elif isinstance(thing, torch.nn.Module):
        yield from (*thing.named_parameters(), *thing.named_buffers())
        for module in thing.modules():
            yield from ((k, v) for k, v in vars(module).items() if not k.startswith("_mod"))
    elif type(thing).__module__.partition(".")[0] not in ("triton", "_pytest"):
        yield from getattr(thing, "__dict__", {}).items()


def sizes_held(things: Collection[Any], sizes: Collection[int]) -> set[int]:
    """The sizes that the things may count on. `sizes` are the arguments', for scale factors."""
    found: set[int] = set()
    for name, value in (pair for thing in things for pair in captured(thing)):
        if isinstance(value, torch.Tensor):
            found.update(value.shape)
        elif type(value) is int and not NOT_A_SIZE.search(name):
            found.add(value)
        elif type(value) is float and "scal" in name.lower():
            powers = [(size, size**power) for size in sizes if size for power in (-1, -0.5, 0.5)]
            found.update(size for size, scale in powers if math.isclose(value, scale, rel_tol=1e-6))
    return found
