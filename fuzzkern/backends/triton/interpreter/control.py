"""Python's statements as the compiler understands them. Rewritten kernels call these.

A `site` is "function:line", the key of a feature; it is empty in Triton's own functions.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from fuzzkern.backends.triton.errors import forwarder, genuine
from fuzzkern.backends.triton.interpreter import promises
from fuzzkern.backends.triton.interpreter.builder import semantic
from fuzzkern.backends.triton.interpreter.formats import Handle, held_as
from fuzzkern.backends.triton.interpreter.running import running
from fuzzkern.model.trace import Unrunnable

# Trips that poll memory and change none of it, after which a loop is taken to be waiting.
_PATIENCE = 1000


class BlockCondition(ValueError):
    """An `if` or `while` on more than one value."""


def plain(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def assign(value: Any) -> Any:
    """Assignment turns a constant into a runtime scalar, which wraps and rounds."""
    if type(value) is tl.tensor:
        return value
    value = plain(value)
    if isinstance(value, int | float):
        return _scalar(value) if value else semantic.to_tensor(value)  # The cache confuses ±0.0.
    if isinstance(value, tuple | list | tl.tuple):
        return getattr(type(value), "_make", tuple)(map(assign, value))
    return value


@functools.lru_cache(maxsize=1024, typed=True)
def _scalar(value: float) -> Any:
    return semantic.to_tensor(value)


def value_of(value: Any) -> Any:
    """`X.value`, where a constexpr parameter is a plain Python value."""
    is_constant = value is None or isinstance(value, int | float | str | tuple | tl.dtype)
    return value if is_constant and not hasattr(value, "value") else value.value


def truth(condition: Any) -> bool:
    condition = plain(condition)
    if type(condition) is not tl.tensor:
        return bool(condition)
    data = condition.handle.data
    if data.size != 1:
        message = "Boolean value of Tensor with more than one value is ambiguous"
        raise genuine(BlockCondition(message))
    return bool(data.item())


def branch(site: str, condition: Any) -> bool:
    taken = truth(condition)
    if site:
        running.trace.features.add(site + (":if" if taken else ":else"))
    return taken


def choose(site: str, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    value = then() if branch(site, condition) else otherwise()
    return assign(value) if type(condition) is tl.tensor else value


def logical_not(value: Any) -> Any:
    return semantic.not_(value) if type(value) is tl.tensor else not value


def logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or` work lane by lane, and only a constant cuts them short."""
    result = None
    for operand in operands:
        value = operand()
        if type(value) is not tl.tensor:
            if bool(value) != is_and:
                return value
        elif result is None:
            result = value
        else:
            result = result.logical_and(value) if is_and else result.logical_or(value)
    return value if result is None else result


def check(condition: Any, message: Any = "") -> None:
    """`assert` is `tl.device_assert`."""
    promises.device_assert(condition, message)


@forwarder
def minimum(*args: Any, **kwargs: Any) -> Any:
    return plain(tl.core.builtin_min(*args, **kwargs))


@forwarder
def maximum(*args: Any, **kwargs: Any) -> Any:
    return plain(tl.core.builtin_max(*args, **kwargs))


@forwarder
def for_loop(site: str, kind: Any, *args: Any, **kwargs: Any) -> Iterable[Any]:
    if kind is tl.static_range:
        args = tuple(map(_static, args))
        loop = kind(*args, **{name: _static(value) for name, value in kwargs.items()})
        return _trips(site, range(loop.start, loop.end, loop.step), None)
    if kind is not builtins.range and kind is not tl.range:
        return kind(*args, **kwargs)
    loop = tl.range(*args, **kwargs)
    bounds = [semantic.to_tensor(assign(bound)) for bound in (loop.start, loop.end, loop.step)]
    if not all(bound.dtype.is_int() and bound.handle.data.size == 1 for bound in bounds):
        raise genuine(TypeError("For loop bounds and step must all be scalar ints"))
    dtype = semantic.integer_promote_impl(bounds[0].dtype, bounds[1].dtype)
    dtype = semantic.integer_promote_impl(dtype, bounds[2].dtype)
    start, end, step = (bound.handle.data.item() for bound in bounds)
    # Compiled loops count upward unless the step is a negative constant.
    if step == 0 or (step < 0 and type(loop.step) is tl.tensor):
        if start < end:
            raise Unrunnable("a loop that steps away from its end is undefined")
        step = 1
    return _trips(site, range(start, end, step), dtype)


def _static(bound: Any) -> Any:
    return bound if bound is None or type(bound) is tl.tensor else tl.constexpr(bound)


def _trips(site: str, values: range, dtype: Any) -> Iterator[Any]:
    _note_trips(site, len(values[:3]))
    for value in values:
        running.checkpoint()
        if dtype is None:
            yield value
        else:
            yield tl.tensor(Handle(np.array([value], held_as(dtype)), dtype), dtype)


def _note_trips(site: str, trips: int) -> None:
    if site:
        running.trace.features.add(f"{site}:trips:{trips if trips < 3 else 'many'}")


class WhileLoop:
    """Entered round a `while` loop, and asked before each trip whether to go on."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._trips = self._idle_trips = 0
        self._polls, self._writes = running.polls, running.writes

    def __enter__(self) -> WhileLoop:
        running.while_depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        running.while_depth -= 1
        _note_trips(self._site, self._trips)

    def continues(self, condition: Any) -> bool:
        if not truth(condition.condition if type(condition) is tl.condition else condition):
            return False
        self._trips += 1
        idle = running.polls != self._polls and running.writes == self._writes
        self._idle_trips = self._idle_trips + 1 if idle else 0
        self._polls, self._writes = running.polls, running.writes
        # With no program left to end the wait, a GPU would hang as well.
        if self._idle_trips > _PATIENCE and running.programs_left:
            raise Unrunnable("a program waits for another, and the interpreter runs one at a time")
        return True
