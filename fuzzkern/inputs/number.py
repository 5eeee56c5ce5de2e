"""`fk.number`. Its recipe is the number itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import DrawContext, interval
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.inputs.scalar import ScalarInput
from fuzzkern.model.shapes import Dim

_NEAREST = 4096


@dataclass(frozen=True)
class NumberInput(ScalarInput[float]):
    tag = "number"

    low: float
    high: float
    ordinary: float | None = None
    """The nominal value, if the harness states it or its `where` rules out the default."""

    @property
    def integral(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def nominal(self) -> float:
        if self.ordinary is not None:
            return self.ordinary
        if self.low <= 1 <= self.high:
            return 1 if self.integral else 1.0
        return self.low if self.integral else (self.low + self.high) / 2

    def candidates(self) -> Sequence[float]:
        """Ever further from the nominal value. Past the nearest, only round numbers are tried."""
        usual, span = self.nominal(), self.high - self.low
        options = {self.low, self.high, 0, *(s * 2**bits for s in (1, -1) for bits in range(63))}
        if self.integral:
            options.update(range(int(usual) - _NEAREST, int(usual) + _NEAREST + 1))
        else:
            options.update(self.low + span * step / 64 for step in range(64))
            options.update(s * 10.0**-digits for s in (1, -1) for digits in range(1, 13))
        kind = int if self.integral else float
        inside = {kind(option) for option in (usual, *options) if self.low <= option <= self.high}
        return sorted(inside, key=lambda option: (abs(option - usual), -option))

    def with_nominal(self, recipe: float) -> NumberInput:
        recipe = recipe if self.integral else float(recipe)
        return self if recipe == self.nominal() else replace(self, ordinary=recipe)

    def generate(self, context: DrawContext, related: Sequence[int] = ()) -> float:
        rng, low, high = context.rng, self.low, self.high
        if self.integral:
            # An integer argument is mostly a size of some kind, and meets the same tests.
            sign = -1 if high < 0 or (low < 0 and rng.random() < 0.4) else 1
            least, most = sorted((sign * int(low), sign * int(high)))
            return sign * draw_size(Dim(max(least, 0), most), related, context.integers, rng)
        anywhere = rng.uniform(low, high)
        any_scale = rng.choice((low, high)) * 10 ** -rng.uniform(0, 8)
        constant = rng.choice(context.reals or [1])
        options = (low, high, 0, 1, -1, anywhere, anywhere, anywhere, any_scale, constant)
        return float(rng.choice([option for option in options if low <= option <= high]))

    def mutate(self, recipe: float, context: DrawContext) -> float:
        given = (*context.case.dims.values(), *context.case.scalars.values())
        return self.generate(context, [abs(value) for value in given if type(value) is int])

    def reduce(self, recipe: float) -> Iterable[float]:
        """An int moves towards the nominal value, and a float loses digits."""
        if recipe == self.nominal():
            return ()
        if isinstance(recipe, int):
            gap = int(recipe - self.nominal())
            options: list[float] = [recipe - int(gap / 2**k) for k in range(1, gap.bit_length())]
            options += [recipe - (gap > 0) + (gap < 0)]
        else:
            options = [float(f"{recipe:.{digits}g}") for digits in (1, 2, 3)]
        return (option for option in options if self.low <= option <= self.high)

    def value(self, recipe: float) -> float:
        return recipe

    def allows(self, recipe: Any) -> bool:
        kinds = int if self.integral else int | float
        return isinstance(recipe, kinds) and self.low <= recipe <= self.high


def number(low: float, high: float) -> NumberInput:
    """A number from `low` to `high`: an int if both are ints, and otherwise a float."""
    low, high = interval("number", (low, high))
    if math.isinf(low) or math.isinf(high):
        raise HarnessError("number needs finite bounds")
    return NumberInput(low, high)
