"""`fk.number`. Its recipe is the number itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.base import BuildContext, DrawContext, InputType, interval
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.model.shapes import Dim


@dataclass(frozen=True)
class NumberInput(InputType[float]):
    tag, aspect, stored_in = "number", "scalar", "scalars"

    low: float
    high: float

    @property
    def integral(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def nominal(self) -> float:
        if self.low <= 1 <= self.high:
            return 1 if self.integral else 1.0
        return self.low if self.integral else (self.low + self.high) / 2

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

    def build(self, recipe: float, context: BuildContext) -> float:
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
