"""The shapes that a failure needs, as a rule such as "N > 64 and N % 64 != 0"."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fuzzkern.model.shapes import Dims


@dataclass(frozen=True)
class Condition:
    low: int | None = None
    high: int | None = None
    modulus: int | None = None
    remainder: int | None = None
    """With a modulus, None means any but 0."""
    no_power: bool = False

    def holds(self, size: int) -> bool:
        if size < (self.low or 0) or (self.high is not None and size > self.high):
            return False
        if self.modulus:
            rest = size % self.modulus
            return rest != 0 if self.remainder is None else rest == self.remainder
        return not (self.no_power and size.bit_count() == 1)

    def words(self, name: str) -> Iterator[str]:
        if self.high is not None and self.high in (self.low, 0):
            yield f"{name} = {self.high}"
            return
        if self.low is not None:
            yield f"{name} > {self.low - 1}"
        if self.high is not None:
            yield f"{name} <= {self.high}"
        if self.modulus:
            test = "!= 0" if self.remainder is None else f"== {self.remainder}"
            yield f"{name} % {self.modulus} {test}"
        if self.no_power:
            yield f"{name} not a power of two"


@dataclass(frozen=True)
class ShapeRule:
    conditions: Mapping[str, Condition]

    def holds(self, dims: Dims) -> bool:
        return all(each.holds(dims.get(name, 0)) for name, each in self.conditions.items())

    def __str__(self) -> str:
        return " and ".join(text for n, each in self.conditions.items() for text in each.words(n))
