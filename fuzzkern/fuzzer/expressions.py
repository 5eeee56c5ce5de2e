"""Arithmetic and conditions over the numbers that a case is made of."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuzzkern.model.formulas import ARITHMETIC, COMPARISONS, UNKNOWN

_OPERATIONS: dict[str, Any] = {
    **ARITHMETIC,
    **COMPARISONS,
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not},
}


@dataclass(frozen=True)
class Variable:
    """A number that the search may choose, such as a dim or one element of an input."""

    key: tuple[Any, ...]
    """Its kind, and then which one it is; see `fuzzer/variables.py`."""
    low: float
    high: float
    now: float
    """Its value in the case at hand, which may be UNKNOWN."""
    integral: bool = True
    allowed: tuple[float, ...] = ()
    """The only values that it may have, in order. Empty for all from low to high."""

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.key == other.key


class Expression:
    __slots__ = ("args", "now", "op", "variable", "variables")

    def __init__(
        self,
        op: str,
        args: tuple[Expression, ...],
        now: float,
        variable: Variable | None = None,
    ) -> None:
        """`now` is its value in the case at hand."""
        self.op, self.args, self.now, self.variable = op, args, now, variable
        self.variables: dict[Variable, None] = {variable: None} if variable else {}
        """Those that it depends on, in a fixed order."""
        for arg in args:
            self.variables |= arg.variables

    def at(self, values: Mapping[Variable, Any], known: dict[Hashable, Any]) -> Any:
        """Its value for many choices at once. `known` keeps the parts that were computed."""
        if self.variable:
            return values[self.variable]
        if not self.args:
            return np.float64(self.now)
        if self not in known:
            found = _OPERATIONS[self.op](*[arg.at(values, known) for arg in self.args])
            known[self] = found if found.dtype == float else found.astype(float)
        return known[self]


def constant(value: float) -> Expression:
    return Expression("constant", (), value)


def of(variable: Variable) -> Expression:
    return Expression("variable", (), variable.now, variable)


def apply(op: str, *operands: Expression | float) -> Expression:
    """The operation on these. It is a constant if they all are."""
    args = tuple(each if isinstance(each, Expression) else constant(each) for each in operands)
    try:
        is_known = all(arg.now == arg.now for arg in args)
        now = float(_OPERATIONS[op](*[arg.now for arg in args])) if is_known else UNKNOWN
    except (ArithmeticError, ValueError):
        now = UNKNOWN
    return Expression(op, args, now) if any(arg.variables for arg in args) else constant(now)
