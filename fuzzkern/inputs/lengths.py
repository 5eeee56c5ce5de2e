"""`fk.lengths`. Its recipe lists lengths, which repeat to fill the tensor.

A negative entry counts down from the upper bound: -1 is the bound itself. Any entry is clamped to
the bounds, so that a recipe builds at all dims.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import BuildContext, DrawContext, InputType, Operand
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.inputs.function import call, needs_of
from fuzzkern.model.case import Case
from fuzzkern.model.dtypes import INTEGERS, dtype_name
from fuzzkern.model.shapes import Dim, Dims, evaluate, one_size, split_shape
from fuzzkern.model.trace import Unrunnable

Entries = tuple[int, ...]
Bound = Callable[..., Any] | None
_FULL = -1
_MOST_ENTRIES = 256
"""Keeps a stored case small."""
_MOST_SINGLY = 16
"""A longer recipe is halved before its entries are shrunk or shown one by one."""
_BATCHES = {"ragged": 10, "all equal": 3, "one long": 3, "one short": 3, "all full": 1}


@dataclass(frozen=True)
class LengthsInput(InputType[Entries]):
    tag, aspect = "lengths", "cuts"  # Like offsets, lengths divide a batch into sequences.
    local = ("functions",)

    shape: tuple[str, ...]
    low: str | None
    high: str | None
    """Each is None if a function gives it, for each element, once the other inputs are built."""
    dtype: str = "int32"
    total: str | None = None
    optional: bool = False
    needs: tuple[str, ...] = ()
    functions: tuple[Bound, Bound] = (None, None)
    """For `low` and `high`."""

    def shape_at(self, dims: Dims) -> tuple[int, ...]:
        return tuple(evaluate(axis, dims) for axis in self.shape)

    def bounds(self, dims: Dims) -> tuple[int, int]:
        """As far as the dims alone tell."""
        high = INTEGERS[self.dtype][1] if self.high is None else evaluate(self.high, dims)
        return evaluate(self.low or "0", dims), high

    def values(self, recipe: Entries, dims: Dims) -> list[int]:
        """The lengths, in row-major order, unless a function gives a bound."""
        (low, high), count = self.bounds(dims), self.elements(dims)
        once = [_clamped(entry, low, high) for entry in recipe]
        if self.total is None:
            return list(itertools.islice(itertools.cycle(once), count))
        left, found = evaluate(self.total, dims), []
        # Each length is as near to its entry as those after it allow.
        for after, entry in zip(reversed(range(count)), itertools.cycle(once)):
            wanted = left // (after + 1) if recipe == self.nominal() else entry
            found.append(min(max(wanted, left - after * high), left - after * low))
            left -= found[-1]
        return found

    def sizes(self) -> Iterable[str]:
        return (*self.shape, *filter(None, (self.low, self.high, self.total)))

    def check(self, name: str, dtypes: Iterable[str]) -> None:
        if self.dtype not in INTEGERS or self.dtype == "bool":
            raise HarnessError(f"input {name!r} holds lengths, which cannot be {self.dtype}")

    def admits_dims(self, dims: Dims) -> bool:
        (low, high), count = self.bounds(dims), self.elements(dims)
        if min(self.shape_at(dims), default=0) < 0:
            return False
        if count and not 0 <= low <= high <= INTEGERS[self.dtype][1]:
            return False
        return self.total is None or count * low <= evaluate(self.total, dims) <= count * high

    def requirement(self) -> str:
        total = f", and lengths that can add up to {self.total}" if self.total else ""
        low, high = self.low or "0", self.high or "its function's result"
        return f"low <= high within {self.dtype} (low is {low}, high is {high}){total}"

    def elements(self, dims: Dims) -> int:
        return math.prod(self.shape_at(dims))

    def nominal(self) -> Entries:
        """All at the upper bound or, given a total, as equal as they can be."""
        return (_FULL,)

    def generate(self, context: DrawContext) -> Entries:
        rng = context.rng
        count = max(min(self.elements(context.case.dims), _MOST_ENTRIES), 1)
        match rng.choices(list(_BATCHES), list(_BATCHES.values()))[0]:
            case "ragged":
                return tuple(self._entry(context) for _ in range(count))
            case "all equal":
                return (self._entry(context),)
            case "one long":
                one, others = rng.choice((_FULL, _FULL, -2)), rng.choice((0, 1, 1, 2))
            case "one short":
                one, others = rng.choice((0, 1, self._entry(context))), _FULL
            case _:
                return self.nominal()
        at = rng.choice((0, count - 1, rng.randrange(count)))
        return tuple(one if position == at else others for position in range(count))

    def mutate(self, recipe: Entries, context: DrawContext) -> Entries:
        """Draws one length anew, or all of them."""
        count = min(self.elements(context.case.dims), _MOST_ENTRIES)
        if count < 1 or context.rng.random() < 0.4:
            return self.generate(context)
        entries = list(itertools.islice(itertools.cycle(recipe), count))
        entries[context.rng.randrange(count)] = self._entry(context)
        return tuple(entries)

    def _entry(self, context: DrawContext) -> int:
        """One length, drawn as a size is. A page's size is another dim, so its multiples count."""
        dims, rng = context.case.dims, context.rng
        low, high = self.bounds(dims)
        if self.total:
            high = min(high, evaluate(self.total, dims))
        elif self.high is None:
            high = min(high, 4 * max(dims.values(), default=1))
            if rng.random() < 0.3:
                return rng.choice((_FULL, -2))
        if not 0 <= low < high:
            return _FULL
        length = draw_size(Dim(low, high), list(dims.values()), context.integers, rng)
        return _FULL if length == high and not self.total else length

    def shrink(self, recipe: Entries) -> Iterator[Entries]:
        """Fewer entries, which also brings the one that matters to the front, and more full."""
        if recipe == self.nominal():
            return
        yield self.nominal()
        if len(recipe) == 1:
            return
        yield from ((entry,) for entry in sorted(set(recipe))[:_MOST_SINGLY])
        yield from (recipe[: len(recipe) // 2], recipe[len(recipe) // 2 :])
        if len(recipe) <= _MOST_SINGLY:
            yield from (recipe[:at] + recipe[at + 1 :] for at in range(len(recipe)))

    def reduce(self, recipe: Entries) -> Iterator[Entries]:
        if recipe == self.nominal():
            return
        for entry in sorted(set(recipe), reverse=True)[:_MOST_SINGLY]:
            for shorter in _shorter(entry):
                yield tuple(shorter if other == entry else other for other in recipe)

    def build(self, recipe: Entries, context: BuildContext) -> Operand:
        import torch

        dims, dtype = context.case.dims, getattr(torch, self.dtype)
        listed = (
            self._within_functions(recipe, context)
            if self._is_computed
            else self.values(recipe, dims)
        )
        values = torch.tensor(listed, dtype=dtype, device=context.device)
        return Operand.like(values.view(self.shape_at(dims)))

    @property
    def _is_computed(self) -> bool:
        return self.low is None or self.high is None

    def _within_functions(self, recipe: Entries, context: BuildContext) -> list[int]:
        lows, highs = (self._each_bound(side, context) for side in (0, 1))
        found = []
        for entry, low, high in zip(itertools.cycle(recipe), lows, highs):
            if not 0 <= low <= high <= INTEGERS[self.dtype][1]:
                raise Unrunnable(f"{context.name} has no length from low={low} to high={high}")
            found.append(_clamped(entry, low, high))
        return found

    def _each_bound(self, side: int, context: BuildContext) -> list[int]:
        """The lower (0) or the upper (1) bound of each element."""
        import torch

        dims, role = context.case.dims, ("low", "high")[side]
        if (function := self.functions[side]) is None:
            return [self.bounds(dims)[side]] * self.elements(dims)
        given, shape = call(function, role, context), self.shape_at(dims)
        try:
            return torch.as_tensor(given).long().broadcast_to(shape).flatten().tolist()
        except (RuntimeError, TypeError, ValueError) as error:
            raise HarnessError(
                f"{role} of input {context.name!r} must give integers that broadcast to {shape}:"
                f" {error}"
            ) from None

    def allows(self, recipe: Any) -> bool:
        return isinstance(recipe, tuple) and {*map(type, recipe)} == {int}

    def aspects(self, recipe: Entries, case: Case) -> Iterable[str]:
        ordinary = self.values(recipe, case.dims) == self.values(self.nominal(), case.dims)
        return [] if ordinary else [self.aspect]

    def describe(self, name: str, recipe: Entries, aspect: str, case: Case) -> str:
        values = self.values(recipe, case.dims)
        words = [self._in_words(value, case.dims) for value in values[:_MOST_SINGLY]]
        shown = f"{name}=[{', '.join(words)}{', ...' * (len(values) > _MOST_SINGLY)}]"
        if 0 in values and self.low is not None:
            return f"{shown} has a length of 0"
        limit = self.bounds(case.dims)[1]
        return shown if self.total or self.high is None else f"{shown} (of at most {limit})"

    def _in_words(self, length: int, dims: Dims) -> str:
        """Only a worker can call a bound's function, so "low" and "high" stand for its result."""
        low, high = self.bounds(dims)
        if self.high is None and length > high // 2:
            return "high" + f" - {high - length}" * (length < high)
        words = str(length)
        if self.low is None and length < high:
            words = f"max({words}, low)" if length else "low"
        return f"min({words}, high)" if self.high is None and length > low else words

    def forced_by_shape(self, name: str, recipe: Entries, case: Case) -> str | None:
        forced = not self.aspects(recipe, case) and 0 in self.values(recipe, case.dims)
        return self.describe(name, recipe, self.aspect, case) if forced else None


def _clamped(entry: int, low: int, high: int) -> int:
    return min(max(entry if entry >= 0 else high + 1 + entry, low), high)


def _shorter(entry: int) -> list[int]:
    """Lengths to try in an entry's place, smallest first."""
    if entry < 0:
        return [0, 1, 2]
    powers = (2**bits + extra for bits in range(entry.bit_length()) for extra in (0, 1))
    return sorted(n for n in {0, *powers, entry // 2, entry - 1} if 0 <= n < entry)


def lengths(
    shape: str,
    low: str | int | Callable[..., Any] = 0,
    high: str | int | Bound = None,
    dtype: object = "int32",
    *,
    total: str | int | None = None,
    optional: bool = False,
) -> LengthsInput:
    """Integers from `low` to `high` inclusive, such as the lengths of a batch's sequences.

    A bound is a size, or a function of dims and inputs that may give one for each element. With
    `total` the lengths add up to that size, which is then the default for `high`.
    """
    if (high := total if high is None else high) is None:
        raise HarnessError('lengths needs an upper bound, as in high="S"')
    functions = (low if callable(low) else None, high if callable(high) else None)
    if total is not None and any(functions):
        raise HarnessError("lengths with a total need sizes as their bounds, not functions")
    return LengthsInput(
        split_shape(shape),
        None if callable(low) else one_size(low),
        None if callable(high) else one_size(high),
        dtype_name(dtype),
        None if total is None else one_size(total),
        optional,
        tuple(name for each in filter(None, functions) for name in needs_of(each, "a bound")),
        functions,
    )
