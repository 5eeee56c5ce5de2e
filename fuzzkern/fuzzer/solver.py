"""Finds values for variables that make conditions true.

It repairs a few hundred guesses at once. For a condition that a guess breaks, it works out which
value one side would need, and undoes the arithmetic on that side down to a variable. It is not
complete, and its answers are only proposals: a run of the kernel shows whether they were right.
"""

from __future__ import annotations

import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from fuzzkern.fuzzer.expressions import Expression, Variable, apply
from fuzzkern.model.formulas import COMPARISONS

_GUESSES = 192
_ROUNDS = 5
_ANSWERS = 12
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "le": "gt", "gt": "le"}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_WEIGHT_OF_A_WISH = 12.0
"""Against 1 for each variable that changes, and up to half as much for each doubling of one."""


def solve(
    needed: Sequence[Expression], wished: Sequence[Expression], rng: random.Random, vary: bool
) -> list[dict[Variable, float]]:
    """Choices that meet all of `needed`, those that meet most of `wished` first.

    With `vary` they are far from the present values, and otherwise near.
    """
    needs = [part for condition in needed for part in _parts(condition)]
    if any(not part.variables and not part.now for part in needs):
        return []
    needs = [part for part in needs if part.variables]
    wishes = [part for condition in wished for part in _parts(condition) if part.variables]
    if not needs:
        return []
    with np.errstate(all="ignore"):
        guesses = _Guesses([*needs, *wishes], rng, vary)
        found: list[tuple[float, dict[Variable, float]]] = []
        for _ in range(_ROUNDS):
            for condition in (*rng.sample(wishes, len(wishes)), *rng.sample(needs, len(needs))):
                guesses.repair(condition)
            met = np.logical_and.reduce([guesses.holds(need) for need in needs])
            broken = sum((~guesses.holds(wish) for wish in wishes), np.zeros(_GUESSES))
            scores = _WEIGHT_OF_A_WISH * broken + guesses.costs()
            best = sorted(np.flatnonzero(met).tolist(), key=scores.__getitem__)[:_ANSWERS]
            found += [(scores[at], guesses.choice(at)) for at in best]
            if best and not broken[best[0]]:
                break
    return [choice for _, choice in sorted(found, key=lambda pair: pair[0])[:_ANSWERS]]


def _parts(condition: Expression, is_true: bool = True) -> Iterator[Expression]:
    """Conditions that all hold exactly when this one has the given truth."""
    op, args = condition.op, condition.args
    if op == "not":
        yield from _parts(args[0], not is_true)
    elif op == ("and" if is_true else "or"):
        for arg in args:
            yield from _parts(arg, is_true)
    elif op in ("and", "or"):
        yield condition if is_true else apply("or", *(apply("not", arg) for arg in args))
    elif op in COMPARISONS:
        yield condition if is_true else apply(_OPPOSITES[op], *args)
    else:
        yield apply("ne" if is_true else "eq", condition, 0)


class _Guesses:
    def __init__(self, conditions: Sequence[Expression], rng: random.Random, vary: bool) -> None:
        self._rng, self._vary = rng, vary
        self._random = np.random.default_rng(rng.getrandbits(32)).random
        self._values: dict[Variable, np.ndarray] = {}
        self._known: dict[Hashable, Any] = {}
        boldness = 0.5 + self._uniform() if vary else self._uniform() ** 2
        for variable in {v: None for condition in conditions for v in condition.variables}:
            is_invalid = not variable.low <= variable.now <= variable.high
            is_drawn = (self._uniform() < boldness) | is_invalid
            self._values[variable] = np.where(is_drawn, self._drawn(variable), variable.now)

    def holds(self, condition: Expression) -> np.ndarray:
        return self._value(condition) != 0

    def choice(self, at: int) -> dict[Variable, float]:
        return {variable: values.item(at) for variable, values in self._values.items()}

    def costs(self) -> np.ndarray:
        """Large sizes take long to run, and a tiny one can keep a mistake from showing."""
        total = self._uniform() * (6 if self._vary else 1)
        thrift = self._rng.uniform(-0.5, 0.3) if self._vary else 0.5
        for variable, values in self._values.items():
            total += (values == variable.now) if self._vary else (values != variable.now)
            if variable.key[0] in ("dim", "pad", "step"):
                total += np.log2(1 + values) * (thrift if variable.key[0] == "dim" else 0.5)
            total += 3 * ((values <= 1) & (values >= 0) & (variable.key[0] in ("dim", "scalar")))
        return total

    def repair(self, condition: Expression, among: Any = True) -> None:
        if not (broken := ~self.holds(condition) & among).any():
            return
        if condition.op == "or":
            for part in _parts(self._rng.choice([a for a in condition.args if a.variables])):
                if part.variables:
                    self.repair(part, broken)
            return
        op, (left, right) = condition.op, condition.args
        if not left.variables or (right.variables and self._rng.random() < 0.5):
            op, left, right = _MIRRORED.get(op, op), right, left
        bound = self._value(right)
        if all(variable.integral for variable in left.variables):
            margin = np.floor(2 ** (self._uniform() * 5)) - (op in ("le", "ge"))
        else:
            margin = np.maximum(abs(bound), 2.0**-10) * 2 ** (1 - self._uniform() * 8)
        sign = {"eq": 0, "lt": -1, "le": -1, "gt": 1, "ge": 1}.get(op, self._rng.choice((-1, 1)))
        self._set(left, bound + sign * margin, broken)

    def _value(self, expression: Expression) -> Any:
        return expression.at(self._values, self._known)

    def _uniform(self) -> np.ndarray:
        return self._random(_GUESSES)

    def _drawn(self, variable: Variable) -> np.ndarray:
        if variable.allowed:
            return np.take(variable.allowed, (self._uniform() * len(variable.allowed)).astype(int))
        low, high = float(variable.low), float(variable.high)
        start = min(max(low, 0), high)
        room = np.where(self._uniform() * (high - low) < start - low, low - start, high - start)
        drawn = start + np.sign(room) * (
            (1 + np.minimum(abs(room), 2.0**32)) ** self._uniform() - 1
        )
        if high - low < 2**16:
            drawn = np.where(self._uniform() < 0.5, drawn, low + self._uniform() * (high - low))
        return np.round(drawn) if variable.integral else drawn

    def _set(self, expression: Expression, wanted: Any, among: np.ndarray) -> None:
        """Changes one variable in some guesses, so that the expression comes near a value."""
        while (variable := expression.variable) is None:
            args = expression.args
            side = self._rng.choice([at for at, arg in enumerate(args) if arg.variables])
            own, other = self._value(args[side]), self._value(args[-1 - side])
            wanted = self._undone(expression.op, side, wanted, own, other)
            expression = args[side]
        wanted = np.round(wanted) if variable.integral else wanted
        if variable.allowed:
            is_valid = np.isin(wanted, variable.allowed)
        else:
            is_valid = (variable.low <= wanted) & (wanted <= variable.high)
        wanted = np.where(is_valid, wanted, self._drawn(variable))
        self._values[variable] = np.where(among, wanted, self._values[variable])
        self._known.clear()

    def _undone(self, op: str, side: int, wanted: Any, own: Any, other: Any) -> Any:
        """What one argument has to be for the operation to give `wanted`. NaN asks for a draw."""
        chance = self._uniform()
        match op, side:
            case "add", _:
                return wanted - other
            case "sub", _:
                return other - wanted if side else wanted + other
            case "mul", _:
                return wanted / other
            case "truediv", 0:
                return wanted * other
            case "floordiv", 0:
                return wanted * other + np.floor(chance * other)
            case "cdiv", 0:
                return wanted * other - np.floor(chance * other)
            case "truediv" | "floordiv" | "cdiv", 1:
                return other / wanted
            case "mod", 0:
                further = np.round((chance - 0.4) ** 3 * 40)
                return own - own % other + wanted + further * other
            case "mod", 1:
                return (other - wanted) / np.floor(2 ** (chance * 5))
            case "lshift", 0:
                return wanted / 2**other
            case "lshift", 1:
                return np.log2(wanted / other)
            case "rshift", 0:
                return np.floor((wanted + chance) * 2**other)
            case "and_", _:
                own, other = (np.asarray(each).astype(np.int64) for each in (own, other))
                return np.where(chance < 0.7, (own & ~other) + wanted, 2 ** np.round(np.log2(own)))
            case "xor", _:
                return np.asarray(wanted).astype(np.int64) ^ np.asarray(other).astype(np.int64)
            case "neg", _:
                return -wanted
            case "abs", _:
                return np.where(chance < 0.5, wanted, -wanted)
            case "next_power_of_2", _:
                return wanted - np.floor(chance * wanted / 2)
            case "bit_length", _:
                return np.floor(2 ** (wanted - 1) * (1 + chance))
            case "pow", 0:
                return abs(wanted) ** (1 / other) * np.where(chance < 0.7, 1, -1)
            case "pow", 1:
                return np.log(wanted) / np.log(other)
            case "sqrt", _:
                return wanted**2
            case "log2", _:
                return 2**wanted
            case "gcd", _:
                return wanted * np.floor(2 ** (chance * 6))
            case "floor" | "ceil", _:
                return wanted + chance * (1 if op == "floor" else -1)
            case "min" | "max" | "trunc" | "rint", _:
                return wanted
        return chance * np.nan
