"""Shows that a branch, trip count or mask state cannot occur in the launches of one kernel.

Inside the kernel this is a proof from its formulas, for every program, trip and lane. What it
assumes of the kernel's arguments is learned from cases; `LaunchFacts` holds that.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fuzzkern.fuzzer.expressions import Expression, Variable, constant, of
from fuzzkern.fuzzer.inequalities import POSSIBLE, Condition, Form, Prover, compared, number, plus
from fuzzkern.fuzzer.operand_sources import Explanation, Sample
from fuzzkern.model.formulas import (
    ARITHMETIC,
    COMPARISONS,
    FIRST,
    LAST,
    MARKERS,
    Formulas,
    Row,
)

_FEW_VALUES = 3
"""An argument that has had no more is taken to be one of them."""
_MOST_ASSUMED = 4
_MOST_CALLS = 16
_ANY_LANE = -1


def noted_values(samples: Sequence[Sample], rows: Sequence[Row], index: int) -> set[float] | None:
    """All that was noted for a node. None unless those were integers."""
    noted = (sample.operands.get(row) for sample in samples for row in rows)
    found = {value for values in noted if values and (value := values[index]) is not None}
    return found if found and all(math.isfinite(v) and v % 1 == 0 for v in found) else None


class ExactExplanation(Explanation):
    """Accepts only a source that no sample contradicts. Any other input is an unknown integer."""

    def _input(self, row: Row, index: int, value: float) -> Expression:
        values = noted_values([self._sample, *self._others], [row], index)
        if values is None or value != value:
            return of(Variable(("anything", row, index), -math.inf, math.inf, value, False))
        if len(values) == 1:
            return constant(value)
        noted = ((other, other.operands.get(row)) for other in self._others)
        evidence = [(s, v) for s, found in noted if found and (v := found[index]) is not None]
        sources = self._simple_sources(row, index, value)
        if exact := [key for key in sources if all(s.gives(key, v) for s, v in evidence)]:
            declared = [key for key in exact if key[0] in ("dim", "scalar", "size")]
            computed = [key for key in exact if key[0] == "node" and not key[1].kernel]
            return self._from(self._rng.choice(declared or computed or exact), value)
        return of(Variable(("integer", row, index), -math.inf, math.inf, value))


def form_of(expression: Expression, prover: Prover) -> Form | None:
    """The form for one of an `ExactExplanation`'s expressions."""
    if variable := expression.variable:
        is_declared = variable.key[0] in ("dim", "scalar")
        lows, highs = ([number(end)] * is_declared for end in (variable.low, variable.high))
        return prover.unknown(variable.key, lows, highs) if variable.integral else None
    if expression.op not in ARITHMETIC:
        return None if expression.args else number(expression.now)
    return prover.apply(expression.op, [form_of(arg, prover) for arg in expression.args], True)


class LaunchFacts:
    """What the samples show of one kernel and of the functions that it calls."""

    def __init__(
        self, kernel: str, samples: Sequence[Sample], are_typical: bool, rng: random.Random
    ) -> None:
        """Unless the samples `are_typical` of all cases, they only tell what is an integer."""
        self.kernel, self.are_typical = kernel, are_typical
        self._rows: dict[Formulas, dict[Row, None]] = {}
        for row in (row for sample in samples for row in sample.operands if row.kernel == kernel):
            self._rows.setdefault(row.formulas, {})[row] = None
        self._samples = [s for s in samples if any(row.kernel == kernel for row in s.operands)]
        self._values: dict[tuple[Formulas, int], set[float] | None] = {}
        calls = (node for each in self._rows for node in each.nodes if node.op == "call")
        called = {node.about.split()[0] for node in calls}
        self._has_every_caller = called <= {each.name for each in self._rows}
        self._rng = rng
        self.explain_anew()

    def explain_anew(self) -> None:
        """Several sources may fit an argument, and a proof may work with only some."""
        self._sample = self._rng.choice(self._samples)
        self._explanation = ExactExplanation(self._sample, self._samples, self._rng)

    @property
    def functions(self) -> list[Formulas]:
        return list(self._rows)

    def values(self, formulas: Formulas, index: int) -> set[float] | None:
        if (key := (formulas, index)) not in self._values:
            self._values[key] = noted_values(self._samples, list(self._rows[formulas]), index)
        return self._values[key]

    def expression(self, formulas: Formulas, index: int) -> Expression | None:
        row = Row(formulas, self.kernel, FIRST)
        is_noted = row in self._sample.operands and self._sample.operands[row][index] is not None
        return self._explanation.expression(row, index, FIRST) if is_noted else None

    def calls(self, formulas: Formulas, depth: int = 0) -> list[Call]:
        """Each way in which the function is reached, or else one call with no known caller."""
        found = [
            Call(formulas, caller, index)
            for other in self._rows
            if self._has_every_caller and other is not formulas and depth < _MOST_CALLS
            for index in other.calls_of(formulas.name)
            for caller in self.calls(other, depth + 1)
        ]
        return found if 0 < len(found) <= _MOST_CALLS else [Call(formulas, None, -1)]


class Call(NamedTuple):
    formulas: Formulas
    caller: Call | None
    at: int
    """The caller's node for the call."""


class _Undecided(Exception):
    """A proof has to be made for each of an argument's few values."""


def is_impossible(facts: LaunchFacts, formulas: Formulas, index: int, state: str) -> bool:
    """Whether a test, a loop or a mask never has this state."""

    def holds_given(assumed: Mapping[Hashable, float], call: Call) -> bool:
        try:
            return _Proof(facts, assumed).refutes(call, index, state)
        except _Undecided as undecided:
            key, values = undecided.args
            return all(holds_given({**assumed, key: value}, call) for value in sorted(values))

    return all(holds_given({}, call) for call in facts.calls(formulas))


class _Proof:
    def __init__(self, facts: LaunchFacts, assumed: Mapping[Hashable, float]) -> None:
        self._facts, self._assumed, self._prover = facts, assumed, Prover()
        self._lanes = itertools.count()

    def refutes(self, call: Call, index: int, state: str) -> bool:
        node, guards = call.formulas.nodes[index], list(self._guards(call, index))

        def never(is_true: bool, lane: int) -> bool:
            return self._prover.refutes(*guards, self._truth(call, index, is_true, lane))

        if node.op == "test" and state in ("true", "false"):
            return never(state == "true", _ANY_LANE)
        if node.op == "trips":
            op, count = ("ge", 3) if state == "many" else ("eq", int(state))
            trips = compared(op, self._value(call, index, FIRST), number(count), True)
            return self._prover.refutes(*guards, trips)
        if node.op != "mask":
            return self._prover.refutes(*guards)
        if state == "some":
            is_scalar = not self._has_lanes(call, index)
            return is_scalar or never(True, _ANY_LANE) or never(False, _ANY_LANE)
        return any(never(state == "all", lane) for lane in (FIRST, LAST))

    def _guards(self, call: Call, index: int) -> Iterator[Condition]:
        if (guard := call.formulas.nodes[index].guard) >= 0:
            yield self._truth(call, guard, True, _ANY_LANE)
        if call.caller:
            yield from self._guards(call.caller, call.at)

    def _has_lanes(self, call: Call, index: int) -> bool:
        """False only for a node that is known to be a scalar."""
        op, args, _, _, _ = call.formulas.nodes[index]
        if op in (*ARITHMETIC, *COMPARISONS, "and", "or", "not", "mask", "constant", *MARKERS):
            return any(self._has_lanes(call, arg) for arg in args)
        return op == "lanes" or self._facts.values(call.formulas, index) is None

    def _followed(self, call: Call, index: int) -> tuple[Call, int]:
        """The node that gives this one its value, in this function, its caller or one it calls."""
        op, args, _, _, about = call.formulas.nodes[index]
        if op in (*MARKERS, "mask"):
            return self._followed(call, args[0])
        if op == "parameter" and call.caller:
            if (given := call.caller.formulas.argument(call.at, about)) is not None:
                return self._followed(call.caller, given)
        if op == "result":
            for callee in self._facts.functions:
                if args[0] in call.formulas.calls_of(callee.name):
                    if (returned := callee.returned(about)) is not None:
                        return self._followed(Call(callee, call, args[0]), returned)
        return call, index

    def _truth(self, call: Call, index: int, is_true: bool, lane: int) -> Condition:
        call, index = self._followed(call, index)
        op, args, _, _, _ = call.formulas.nodes[index]
        if op == "not":
            return self._truth(call, args[0], not is_true, lane)
        if op in ("and", "or"):
            parts = [self._truth(call, arg, is_true, lane) for arg in args]
            return "all" if is_true == (op == "and") else "any", parts
        if op in COMPARISONS:
            left, right = (self._value(call, arg, lane) for arg in args)
            return compared(op, left, right, is_true)
        if op == "and_" and is_true:  # Of masks that other functions made, say.
            return "all", [self._truth(call, arg, True, lane) for arg in args]
        value = self._value(call, index, lane)
        return POSSIBLE if value is None else compared("ne", value, {}, is_true)

    def _value(self, call: Call, index: int, lane: int) -> Form | None:
        call, index = self._followed(call, index)
        (op, args, _, _, about), prover = call.formulas.nodes[index], self._prover
        if op == "constant":
            return number(about)
        if op not in (*ARITHMETIC, "trips", "lanes", "loop", "program"):
            return self._input(call, index)
        given = [self._value(call, arg, lane) for arg in args]
        if op == "program":
            return prover.unknown(("program", about), [{}], [_before(given[0])])
        if op == "lanes" and lane == _ANY_LANE:
            return prover.unknown(next(self._lanes), given[:1], [_before(given[1])])
        if op == "lanes":
            return given[0] if lane == FIRST else _before(given[1])
        if op in ARITHMETIC:
            return prover.apply(op, given, False)
        start, end, step = given
        if not prover.refutes(compared("le", step, {}, True)):
            steps = self._facts.values(call.formulas, args[2]) or [0]
            counts_upward = op == "loop" and min(steps) > 0
            bounds = ([start], [_before(end)]) if counts_upward else ()
            return prover.unknown((call, index), *bounds)
        trips = prover.apply("cdiv", [prover.apply("sub", [end, start], False), step], False)
        if op == "trips":
            return prover.apply("max", [trips, {}], False)
        trip = prover.unknown((call, index), [{}], [_before(trips)])
        return prover.apply("add", [start, prover.apply("mul", [trip, step], False)], False)

    def _input(self, call: Call, index: int) -> Form | None:
        facts, op = self._facts, call.formulas.nodes[index].op
        if (values := facts.values(call.formulas, index)) is None:
            return None
        is_kernels = call.formulas.name == facts.kernel
        is_uniform = op == "grid" or (op == "parameter" and is_kernels)
        is_uniform |= op == "static" and (is_kernels or facts.calls(call.formulas) == [call])
        is_trusted = op == "global" or (is_uniform and facts.are_typical)
        if is_trusted and len(values) == 1:
            return number(*values)
        if is_trusted and (expression := facts.expression(call.formulas, index)):
            if not any(variable.key[0] == "integer" for variable in expression.variables):
                if (form := form_of(expression, self._prover)) is not None:
                    return form
        if (key := (call.formulas, index)) in self._assumed:
            return number(self._assumed[key])
        if is_trusted and len(values) <= _FEW_VALUES and len(self._assumed) < _MOST_ASSUMED:
            raise _Undecided(key, values)
        return self._prover.unknown((call, index))


def _before(end: Form | None) -> Form | None:
    return None if end is None else plus(end, -1)
