"""Works out where in a case the operands of a comparison come from.

A formula's inputs are only numbers that were noted. An input is taken to be a dim, a stride, an
element or another formula's result if it has had that one's value in most of the cases at hand.
"""

from __future__ import annotations

import functools
import math
import random
import re
from collections.abc import Iterator, Sequence

import numpy as np

from fuzzkern.fuzzer.contents import SUMMARIES, holders
from fuzzkern.fuzzer.expressions import Expression, Variable, apply, constant, of
from fuzzkern.fuzzer.mutate import Context
from fuzzkern.fuzzer.variables import Elements, Key, Quantities
from fuzzkern.model.case import Case
from fuzzkern.model.formulas import (
    ARITHMETIC,
    COMPARISONS,
    FIRST,
    INPUTS,
    LAST,
    LEAVES,
    LOGIC,
    MARKERS,
    NAMED,
    TURNS,
    UNKNOWN,
    Row,
    Values,
)

_COMPUTED = frozenset((*ARITHMETIC, *COMPARISONS, *LOGIC))
_PRIORS = {"dim": 4, "scalar": 4, "dtype": 4, "size": 2, "node": 2, "somewhere": 0.2}
"""How likely each kind of source is, against 1 for the rest."""
_ALWAYS_PRESENT = ("dim", "scalar", "size")
_NAMED_PRIOR = 5
"""The factor for a source whose name occurs in the input's source code."""
_DOUBT_OF_A_MISS = 0.1
_MOST_MISSES = 0.3
_ROUNDING = 2.0**-7
_SURE_AFTER = 6
"""Cases that have to agree on a source before the values of tensors are not even looked at."""
_POSITIONS = (0, 1, 2, -2, -1)
_MOST_COUNTED = 256
_SHORT = 8
"""In an input of no more elements than this, each is a variable of its own."""
_ALIGNMENT, _LEAST_ADDRESS = 64, 2**32


class Sample:
    """A case, and the values that its run noted."""

    def __init__(
        self,
        case: Case,
        operands: dict[Row, Values],
        outputs: Sequence[Sequence[int]],
        context: Context,
    ) -> None:
        """`outputs` has the shapes of its outputs."""
        self.case, self.operands, self.domain = case, operands, context.domain
        self._outputs, self._read_elements = outputs, context.read_elements
        self._values: dict[tuple[Row, int], Values] = {}

    def values(self, row: Row, lane: int = FIRST) -> Values:
        key = row, lane if row.formulas.has_lanes else FIRST
        if key not in self._values:
            self._values[key] = row.formulas.evaluate(self.operands[row], key[1])
        return self._values[key]

    def other_programs(self, row: Row) -> list[Row]:
        """The same function in the other programs of the launch that noted their values."""
        rows = (row._replace(turn=turn) for turn in TURNS if row.kernel and turn != row.turn)
        return [other for other in rows if other in self.operands]

    @functools.cached_property
    def quantities(self) -> Quantities:
        return Quantities(self.case, self.domain, self._outputs)

    @functools.cached_property
    def elements(self) -> Elements:
        writable = holders(self.case, self.domain)
        found = self._read_elements(self.case)
        return {name: each for name, each in found.items() if name in writable and each.size}

    @functools.cached_property
    def sources(self) -> dict[float, list[Key]]:
        """The quantities and the results of formulas, by value."""
        found: dict[float, list[Key]] = {}
        for key, expression in self.quantities.all.items():
            found.setdefault(expression.now, []).append(key)
        for row in self.operands:
            first, last = self.values(row, FIRST), self.values(row, LAST)
            for index, (node, value) in enumerate(zip(row.formulas.nodes, first, strict=True)):
                if (
                    node.op in _COMPUTED
                    and node.line
                    and value is not None
                    and value == last[index]
                ):
                    found.setdefault(value, []).append(("node", row, index))
        return found

    def may_hold(self, value: float) -> bool:
        """Whether an input is likely to hold the number. It spares building them."""
        inputs, recipes = self.domain.inputs, self.case.recipes().values()
        if value % 1 or not all(inputs[name].floating for name in holders(self.case, self.domain)):
            return True
        return any(abs(float(m.value)) == abs(value) for r in recipes for m in r.values.marks)

    def gives(self, source: Key, value: float) -> bool:
        match source:
            case ("constant", known):
                return value == known
            case ("node", row, index):
                return row in self.operands and self.values(row)[index] == value
            case ("element" | "summary" | "somewhere", name, *_) if name not in self.elements:
                return False
            case ("element", name, at):
                return -self.elements[name].size <= at < self.elements[name].size and bool(
                    self.elements[name][at] == value
                )
            case ("summary", name, how):
                return math.isclose(
                    SUMMARIES[how](self.elements[name]), value, rel_tol=_ROUNDING * (value % 1 != 0)
                )
            case ("somewhere", name):
                return bool((abs(self.elements[name]) == abs(value)).any())
        if (quantity := self.quantities.all.get(source)) is None:
            return False
        if source[0] == "address":
            return value > _LEAST_ADDRESS and (value - quantity.now) % _ALIGNMENT == 0
        return quantity.now == value


class Explanation:
    """One guess at what the formulas of a sample mean, in terms of its case's variables."""

    def __init__(
        self, sample: Sample, others: Sequence[Sample], rng: random.Random, any_lane: bool = False
    ) -> None:
        """`others` are the evidence for choosing among sources that have the same value. With
        `any_lane`, the lane of a block is a variable too."""
        self._sample, self._rng, self._any_lane = sample, rng, any_lane
        self._others = [other for other in dict.fromkeys(others) if other is not sample]
        self._made: dict[tuple[Row, int, int], Expression] = {}
        self._pending: set[tuple[Row, int]] = set()
        self._boundaries: dict[str, dict[int, Expression]] = {}
        self.bounds: list[Expression] = []
        """Conditions for the elements that were used to be valid."""
        self.is_complete = True
        """Whether each input that was met has a source."""

    def expression(self, row: Row, index: int, lane: int) -> Expression:
        node = row.formulas.nodes[index]
        value = self._sample.values(row)[index]
        is_passed = node.op in ("parameter", "result") and value != value
        key = row, index, FIRST if node.op in LEAVES and not is_passed else lane
        if key not in self._made:
            self._pending.add((row, index))
            self._made[key] = self._explained(row, index, lane)
            self._pending.discard((row, index))
        return self._made[key]

    def _explained(self, row: Row, index: int, lane: int) -> Expression:
        node, noted = row.formulas.nodes[index], self._sample.operands[row][index]
        others = self._sample.other_programs(row)
        if noted is None and node.op in LEAVES:
            for other in others:
                if self._sample.operands[other][index] is not None:
                    return self.expression(other, index, lane)
        noted = UNKNOWN if noted is None else noted
        if node.op == "constant":
            return constant(node.about)
        if node.op == "global" or (node.op == "program" and row.turn != LAST and others):
            return constant(noted)
        if node.op in INPUTS:
            if noted != noted and (origin := self._passed_from(row, index)):
                return self.expression(*origin, lane)
            return self._input(row, index, noted)
        args = [self.expression(row, arg, lane) for arg in node.args]
        if node.op in MARKERS:
            # A formula can be wrong: an int32 wraps, and a loop's trips overwrite each other.
            is_wrong = abs(args[0].now - noted) > 1e-3 * abs(noted) * (noted % 1 != 0)
            if node.op == "test":
                is_wrong = noted == noted and args[0].now == args[0].now
                is_wrong &= bool(args[0].now) != bool(noted)
            return self._input(row, index, noted) if is_wrong else args[0]
        if node.op in ("program", "loop"):
            # Either the same one of another grid or range, or again the last.
            if noted == noted and self._rng.random() < 0.3:
                return constant(noted)
            start, end, step = args if node.op == "loop" else (constant(0), args[0], constant(1))
            trips = apply("cdiv", apply("sub", end, start), step)
            last = apply("add", start, apply("mul", apply("sub", trips, 1), step))
            return last if last.now == noted or noted != noted else constant(noted)
        if node.op == "count":
            return self._count(row, index, noted, args[0])
        if node.op == "lanes" and self._any_lane and args[0].now < args[1].now:
            key = "lane", row.formulas.name, index
            return of(Variable(key, args[0].now, args[1].now - 1, args[0].now))
        if node.op == "lanes":
            return apply("sub", args[1], 1) if lane == LAST else args[0]
        if node.op == "trips":
            return apply("max", apply("cdiv", apply("sub", args[1], args[0]), args[2]), 0)
        return args[0] if node.op == "mask" else apply(node.op, *args)

    def _passed_from(self, row: Row, index: int) -> tuple[Row, int] | None:
        """The node of another function of the kernel that made a block, which cannot be noted."""
        op, args, _, _, about = row.formulas.nodes[index]
        for other in (each for each in self._sample.operands if each[1:] == row[1:] and row.kernel):
            found = None
            if op == "result" and args[0] in row.formulas.calls_of(other.formulas.name):
                found = other.formulas.returned(about)
            elif op == "parameter" and (calls := other.formulas.calls_of(row.formulas.name)):
                found = other.formulas.argument(calls[-1], about)
            if found is not None and (other, found) not in self._pending:
                return other, found
        return None

    def _input(self, row: Row, index: int, value: float) -> Expression:
        words = set(re.findall(r"[a-z0-9]+", str(row.formulas.nodes[index].about).lower()))
        if not math.isfinite(value):
            return self._data(row, index, value, words)
        noted = ((other, other.operands.get(row)) for other in self._others)
        evidence = [(s, v) for s, found in noted if found and (v := found[index]) is not None]

        def with_misses(sources: Iterator[Key]) -> dict[Key, int]:
            return {key: sum(not s.gives(key, v) for s, v in evidence) for key in sources}

        misses = with_misses(self._simple_sources(row, index, value))
        is_sure = not min(misses.values()) and len(evidence) >= _SURE_AFTER
        if not is_sure and self._sample.may_hold(value):
            misses |= with_misses(self._element_sources(value))
        fewest = min(misses.values())
        if fewest > _MOST_MISSES * len(evidence):
            self.is_complete = False
            return self._guess(row, index, value, words, evidence)
        weights = [
            _prior(key, words) * _DOUBT_OF_A_MISS ** (n - fewest) for key, n in misses.items()
        ]
        return self._from(self._rng.choices(list(misses), weights)[0], value)

    def _simple_sources(self, row: Row, index: int, value: float) -> Iterator[Key]:
        yield ("constant", value)
        for key in self._sample.sources.get(value, ()):
            if key[0] != "node":
                yield key
            elif key[1:] not in self._pending and not (key[1] == row and key[2] > index):
                if not key[1].kernel or key[1][1:] == row[1:]:  # Values flow within a program.
                    yield key
        if value > _LEAST_ADDRESS and not NAMED <= value < NAMED + 2**32:
            addresses = (key for key in self._sample.quantities.all if key[0] == "address")
            yield from (key for key in addresses if self._sample.gives(key, value))

    def _element_sources(self, value: float) -> Iterator[Key]:
        for name in self._sample.elements:
            keys: list[Key] = [("element", name, at) for at in _POSITIONS]
            summaries = () if name in self._sample.domain.offsets else SUMMARIES
            keys += [("somewhere", name), *(("summary", name, how) for how in summaries)]
            yield from (key for key in keys if self._sample.gives(key, value))

    def _from(self, source: Key, value: float) -> Expression:
        sample = self._sample
        match source:
            case ("constant", _):
                return constant(value)
            case ("node", row, index):
                return self.expression(row, index, FIRST)
            case ("element", name, at):
                return self._element(name, at)
            case ("somewhere", name):
                places = np.flatnonzero(abs(sample.elements[name]) == abs(value)).tolist()
                element = self._element(name, self._rng.choice(places))
                return element if element.now == value else apply("neg", element)
            case ("summary", name, how):
                return self._summary(name, how, value)
        quantity = sample.quantities.all[source]
        return quantity if quantity.now == value else apply("add", quantity, value - quantity.now)

    def _summary(self, name: str, how: str, value: float) -> Expression:
        size = self._sample.elements[name].size
        if size > _SHORT or how not in ("max", "min", "sum"):
            return self._variable(("summary", name, how), value)
        elements = [self._element(name, at) for at in range(size)]
        return functools.reduce(functools.partial(apply, how.replace("sum", "add")), elements)

    def _element(self, name: str, at: int) -> Expression:
        """The first few are counted from the start, so that each has only one variable."""
        values = self._sample.elements[name]
        at %= values.size
        is_last = at == values.size - 1 and (at > 0 or name in self._sample.domain.offsets)
        at -= values.size * (is_last or at >= max(values.size - 2, _SHORT))
        element = self._variable(("element", name, at), float(values[at]))
        if name in self._sample.domain.offsets:
            known = self._boundaries.setdefault(name, {})
            for other, bound in known.items():
                self.bounds.append(
                    apply("le" if other < at % values.size else "ge", bound, element)
                )
            known[at % values.size] = element
        return element

    def _variable(self, key: Key, value: float) -> Expression:
        variable, bounds = self._sample.quantities.element(key, value)
        self.bounds += bounds
        return variable

    def _data(self, row: Row, index: int, value: float, words: set[str]) -> Expression:
        """A value that is likely to have been loaded from some input."""
        self.is_complete = False
        if not (names := holders(self._sample.case, self._sample.domain)):
            return constant(value)
        (name,) = self._rng.choices(names, [_prior(("data", name), words) ** 2 for name in names])
        is_integer = not self._sample.domain.inputs[name].floating
        size = len(self._sample.elements.get(name, ())) if is_integer else 0
        if 0 < size <= _SHORT and value != value and self._rng.random() < 0.5:
            return self._element(name, self._rng.randrange(size))
        return self._variable(("data", name, row.formulas.name, index), value)

    def _count(self, row: Row, index: int, value: float, condition: Expression) -> Expression:
        """The number of elements that meet a condition."""
        inputs = [variable.key[1] for variable in condition.variables if variable.key[0] == "data"]
        if not inputs:
            return self._input(row, index, value)
        self.bounds.append(condition)
        return of(Variable(("count", inputs[0], index), 0, _MOST_COUNTED, value))

    def _guess(
        self,
        row: Row,
        index: int,
        value: float,
        words: set[str],
        evidence: Sequence[tuple[Sample, float]],
    ) -> Expression:
        """For an input with no source: a line through the quantity that it follows best."""
        pairs = [(self._sample, value), *((s, v) for s, v in evidence if math.isfinite(v))]
        keys = [key for key in self._sample.quantities.all if key[0] in _ALWAYS_PRESENT]
        if keys and len(pairs) > 2:
            xs = np.array([[s.quantities.all[key].now for key in keys] for s, _ in pairs], float)
            ys = np.array([v for _, v in pairs], float)
            with np.errstate(all="ignore"):
                xs, ys = xs - xs.mean(0), ys - ys.mean()
                slopes = np.nan_to_num(ys @ xs / (xs * xs).sum(0), posinf=0, neginf=0)
                fits = np.nan_to_num(slopes * (ys @ xs) / (ys @ ys))
            if self._rng.random() < fits[best := int(fits.argmax())] ** 2:
                quantity = self._sample.quantities.all[keys[best]]
                change = apply("mul", apply("sub", quantity, quantity.now), float(slopes[best]))
                return apply("add", change if value % 1 else apply("trunc", change), value)
        return self._data(row, index, value, words) if self._rng.random() < 0.5 else constant(value)


def _prior(source: Key, words: set[str]) -> float:
    prior = _PRIORS.get(source[0], 1)
    for part in source[:3]:
        if type(part) is str and words.intersection(part.lower().split("_")):
            prior *= _NAMED_PRIOR
    return prior
