"""Proves that conditions on integers cannot hold, by bounding linear forms.

It is sound for exact arithmetic, and far from complete. None stands for a value that it knows
nothing about, not even that it is an integer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from fuzzkern.model.formulas import ARITHMETIC

Form = dict[int, Fraction]
"""A coefficient for each unknown, by its number. That of `_ONE` is the constant term."""
Condition = tuple[Any, ...]
"""("all", parts), ("any", parts), or ("nonnegative", form)."""

POSSIBLE: Condition = ("all", ())
_ONE = -1
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_MOST_STEPS = 3000
"""For one proof, after which it is given up."""


def number(value: float) -> Form | None:
    return _sum((1, {_ONE: Fraction(value)})) if math.isfinite(value) and value % 1 == 0 else None


def _sum(*terms: tuple[Any, Form]) -> Form:
    total: Form = {}
    for factor, form in terms:
        for unknown, coefficient in form.items():
            total[unknown] = total.get(unknown, 0) + factor * coefficient
    return {unknown: coefficient for unknown, coefficient in total.items() if coefficient}


def plus(form: Form, amount: int | Fraction) -> Form:
    return _sum((1, form), (amount, {_ONE: Fraction(1)}))


def _fixed(form: Form) -> Fraction | None:
    return form.get(_ONE, Fraction(0)) if form.keys() <= {_ONE} else None


def compared(op: str, left: Form | None, right: Form | None, is_true: bool) -> Condition:
    if left is None or right is None:
        return POSSIBLE
    op, gap = op if is_true else _OPPOSITES[op], _sum((1, left), (-1, right))
    least = {"ge": 0, "eq": 0, "gt": 1, "ne": 1}
    most = {"le": 0, "eq": 0, "lt": -1, "ne": -1}
    sides = [plus(gap, -least[op])] if op in least else []
    sides += [plus(_sum((-1, gap)), most[op])] if op in most else []
    return "any" if op == "ne" else "all", [("nonnegative", side) for side in sides]


class Prover:
    """Holds the unknowns. Each has bounds, in terms of earlier ones."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._bounds: list[tuple[Sequence[Form], Sequence[Form]]] = []
        self._steps = 0

    def unknown(
        self, key: Hashable, lows: Sequence[Form | None] = (), highs: Sequence[Form | None] = ()
    ) -> Form:
        """An integer, which is the same for the same key."""
        if key not in self._numbers:
            self._numbers[key] = len(self._bounds)
            low, high = ([form for form in side if form is not None] for side in (lows, highs))
            self._bounds.append((low, high))
        return {self._numbers[key]: Fraction(1)}

    def apply(self, op: str, given: Sequence[Form | None], rounds_down: bool) -> Form | None:
        """One of `ARITHMETIC`. Python's division rounds down, and a kernel's toward zero."""
        args = [form for form in given if form is not None]
        if len(args) < len(given) or op in ("truediv", "sqrt", "log2", "pow"):
            return None
        key = op, rounds_down, tuple(frozenset(form.items()) for form in args)
        first, last, size = args[0], args[-1], _fixed(args[-1])
        fixed = [int(value) for value in map(_fixed, args) if value is not None]
        if op in ("floordiv", "mod", "cdiv") and size == 0:
            return self.unknown(key)
        if len(fixed) == len(args) and min(fixed) >= 0 and not op.endswith("shift"):
            return number(float(ARITHMETIC[op](*fixed)))
        match op:
            case "add" | "sub":
                return _sum((1, first), (1 if op == "add" else -1, last))
            case "neg":
                return _sum((-1, first))
            case "trunc" | "floor" | "ceil" | "rint":
                return first
            case "mul" if size is not None:
                return _sum((size, first))
            case "mul" if (factor := _fixed(first)) is not None:
                return _sum((factor, last))
            case "mul" if min(lows := [self._least(form) for form in args]) >= 0:
                highs = [self._most(form) for form in args]
                return self.unknown(key, [number(math.prod(lows))], [number(math.prod(highs))])
            case "lshift" if size is not None and 0 <= size < 64:
                return _sum((2**size, first))
            case "rshift" if size is not None and 0 <= size < 64:
                return self.apply("floordiv", [first, number(2 ** int(size))], True)
            case "floordiv" | "cdiv" if size is not None and size > 0:
                exact, slack = _sum((1 / size, first)), (size - 1) / size
                if all(coefficient.denominator == 1 for coefficient in exact.values()):
                    return exact
                is_floor = rounds_down or self._least(first) >= 0
                low = exact if op == "cdiv" else plus(exact, -slack)
                high = exact if op == "floordiv" and is_floor else plus(exact, slack)
                return self.unknown(key, [low], [high])
            case "mod" if self._least(last) > 0:
                is_natural = self._least(first) >= 0
                low = {} if rounds_down or is_natural else plus(_sum((-1, last)), 1)
                return self.unknown(key, [low], [plus(last, -1), first if is_natural else None])
            case "min":
                return self.unknown(key, [number(min(map(self._least, args)))], args)
            case "max":
                return self.unknown(key, args, [number(max(map(self._most, args)))])
            case "abs":
                return self.unknown(key, [{}, first])
            case "next_power_of_2" if self._least(first) > 0:
                return self.unknown(key, [first], [plus(_sum((2, first)), -1)])
        return self.unknown(key)

    def refutes(self, *conditions: Condition) -> bool:
        """Whether they cannot all hold."""
        self._steps = 0
        return self._refutes(list(conditions), [])

    def _refutes(self, pending: list[Condition], facts: list[Form]) -> bool:
        choices, new = [], []
        while pending:
            kind, content = pending.pop()
            if kind == "all":
                pending += content
            elif kind == "any":
                choices.append((kind, content))
            else:
                new.append(content)
        facts = [*facts, *new]
        pairs = (_sum((1, a), (1, b)) for a, b in itertools.product(new, facts) if a is not b)
        if any(self._most(form) < 0 for form in itertools.chain(new, pairs)):
            return True
        if not choices or self._steps > _MOST_STEPS:
            return False
        (_, options), *others = choices
        return all(self._refutes([option, *others], facts) for option in options)

    def _least(self, form: Form) -> float:
        return -self._most(_sum((-1, form)))

    def _most(self, form: Form) -> float:
        """An upper bound of a form whose value is an integer."""
        return min(map(math.floor, self._upper_bounds(form)), default=math.inf)

    def _upper_bounds(self, form: Form) -> Iterator[Fraction]:
        """Replaces the latest unknown by each of its bounds, until only a number is left."""
        self._steps += 1
        if (value := _fixed(form)) is not None:
            yield value
        elif self._steps <= _MOST_STEPS:
            rest = dict(form)
            coefficient = rest.pop(latest := max(form))
            for bound in self._bounds[latest][coefficient > 0]:
                yield from self._upper_bounds(_sum((1, rest), (coefficient, bound)))
