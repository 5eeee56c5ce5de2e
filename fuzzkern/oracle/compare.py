"""The value oracle: a cheap test, then witnesses until the error is explained or cannot be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuzzkern.execution import places
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.clock import Clock
from fuzzkern.execution.reference import Expected
from fuzzkern.oracle import subnormals
from fuzzkern.oracle.elements import Mismatch, Pair
from fuzzkern.oracle.hearing import Hearing
from fuzzkern.oracle.noise import Arithmetic
from fuzzkern.oracle.witness import Unsettled, Witnesses
from fuzzkern.spec.gates import GATES
from fuzzkern.spec.target import Target

_ROUGH_ROUNDOFFS, _ROUGH_NARROW_ROUNDOFFS = 1024, 16
_CHECK_MODEL_EVERY = 8


@dataclass
class Comparison:
    mismatches: list[Mismatch] = field(default_factory=list)
    undecidable: str = ""
    """Why no element could be judged, if none could."""
    unsettled: str = ""
    """Why a result that looks wrong could not be given a budget, if it could not."""
    ratio: float = 0.0
    drift: float = 0.0
    witnesses: int = 0
    cost: float = 0.0
    excused: bool = False
    """It is outside the witnesses' budget, but torch's own result is as far out."""


@dataclass
class ValueOracle:
    target: Target
    call: Call
    expected: Expected
    clock: Clock
    precision: str | None
    final: bool
    """Take no short cut: this answer decides whether there is a finding."""
    lenient: bool = False
    """Spend no witness on a result that is roughly right."""

    def compare(
        self, results: Mapping[str, torch.Tensor | None], gaps: Mapping[str, float]
    ) -> Comparison:
        """`gaps` has the cheap test's answer for the results that the gauge has read."""
        comparison, suspects = Comparison(), []
        for place, got in results.items():
            if got is None or not got.numel() or place not in self.expected.results:
                continue
            want, dtype = self.expected.results[place], self.expected.dtypes[place]
            if gaps.get(place, math.inf) <= 1:
                comparison.ratio = max(comparison.ratio, gaps[place])
                continue
            pair = Pair(place, got, want, dtype, self._arithmetic.roundoff)
            if place not in gaps and (ratio := float((pair.gap / pair.rounding).max())) <= 1:
                comparison.ratio = max(comparison.ratio, ratio)
            else:
                suspects.append(pair)
        if self.lenient:
            rough = self._roughly_right({pair: pair.gap for pair in suspects})
            suspects = [pair for pair in suspects if pair not in rough]
        if suspects:
            try:
                self._investigate(suspects, comparison, len(results))
            except Unsettled as reason:
                comparison.undecidable = str(reason)
        return comparison

    def _investigate(self, suspects: list[Pair], comparison: Comparison, results: int) -> None:
        witnesses = Witnesses(self.target, self.call, self.expected, self._arithmetic, self.clock)
        errors = {pair: self._judged_error(pair) for pair in suspects}
        comparison.drift = max(pair.drift(error) for pair, error in errors.items())

        rough = self._roughly_right(errors)
        heard = {pair: own for pair, own in errors.items() if not (self.lenient and pair in rough)}
        hearing = Hearing(witnesses, heard, self.final, self.expected.cost)
        hearing.call_ordinary(rough, has_model=bool(self.target.witness))
        hearing.call_held()
        hearing.call_for_ties()
        if not self.target.witness:
            if self._arithmetic.operands or self._arithmetic.convolved:
                hearing.call_leaning()
            hearing.call_recomputing()
        if hearing.open and self.target.native:
            witnesses.add_native()
            hearing.update()
            comparison.excused = not hearing.open
        if self.target.witness and witnesses.count and self._checks_model:
            witnesses.check_model()
        comparison.witnesses, comparison.cost = witnesses.count, witnesses.cost
        comparison.ratio = max([comparison.ratio, *hearing.ratios.values()])

        budgets = {pair: hearing.budget(pair) for pair in hearing.open}
        gradients = {p.place: own for p, own in budgets.items() if places.is_gradient(p.place)}
        kinks = witnesses.kinks(gradients) if gradients else set()
        for pair, budget in budgets.items():
            wrong = errors[pair] > budget
            for kind, where in pair.kinds(self._tainted(pair.place)).items():
                excused = kind == "value" and pair.place in kinks
                if not excused and (found := pair.mismatch(kind, wrong & where, budget)):
                    comparison.mismatches.append(found)
        flushed = subnormals.mismatch(self.target, self.call, suspects, witnesses)
        if flushed and self.target.native:
            witnesses.add_native()
            flushed = subnormals.mismatch(self.target, self.call, suspects, witnesses)
            comparison.excused |= not flushed
        if flushed:
            others = (
                m for m in comparison.mismatches if (m.place, m.kind) != (flushed.place, "value")
            )
            comparison.mismatches = [flushed, *others]

        if not witnesses.count:
            return
        spreads = [witnesses.spreads[pair.place] for pair in suspects]
        if len(suspects) == results and all(s.overflowed for s in spreads):
            comparison.undecidable = "an intermediate of the reference nears its format's maximum"
        elif len(suspects) == results and all(s.deviation.isinf().all() for s in spreads):
            comparison.undecidable = "rounding decides where NaN and Inf are"

    def _roughly_right(self, errors: Mapping[Pair, torch.Tensor]) -> set[Pair]:
        """Those whose errors are all small beside their largest element. It waits for the device
        once, since with several workers on a GPU it is the waits that limit the rate."""
        own, answers = self._arithmetic, {}
        for pair, error in errors.items():
            if self.final or not pair.limits:
                continue
            saved = own.saved if places.is_gradient(pair.place) else None
            narrow = own.operands or own.convolved or saved
            share = 2 * pair.limits.roundoff + _ROUGH_ROUNDOFFS * own.roundoff
            share += _ROUGH_NARROW_ROUNDOFFS * narrow.roundoff if narrow else 0
            answers[pair] = error.max() <= share * pair.want.abs().nan_to_num_(0, 0).max()
        passed = torch.stack([*answers.values()]).tolist() if answers else []
        return set(itertools.compress(answers, passed))

    def _judged_error(self, pair: Pair) -> torch.Tensor:
        """Zeroes the error where the contract says nothing, or where it is waived."""
        error = pair.error
        silent = self._formula_dependent() if places.is_gradient(pair.place) else set()
        waive = self.target.waive
        silent |= {k for k in GATES["EXC-01"].kinds if "EXC-01" in waive or f"EXC-01:{k}" in waive}
        if not silent:
            return error
        kinds = pair.kinds(tainted := self._tainted(pair.place))
        if "spread" in silent and tainted:
            # The NaN that spreads also covers elements that the reference makes infinite.
            error = error.masked_fill(kinds["class"] & pair.got.isnan(), 0)
        for kind in silent & kinds.keys():
            error = error.masked_fill(kinds[kind], 0)
        return error

    def _formula_dependent(self) -> set[str]:
        """The kinds of mismatch by which two correct formulas for a gradient can differ.

        inf * (a + b) and inf * a + inf * b are of different classes. Autograd makes NaN of 0 / 0
        where a closed form has a limit. And no derivative is defined at a NaN or an overflow.
        """
        kinds = {"class"} if self._tainted_gradients else {"class", "swallowed"}
        if self._undefined_derivative:
            kinds |= {"value", "spread", "minted"}
        return kinds

    @property
    def _checks_model(self) -> bool:
        return self.final or (not self.lenient and self.call.seed % _CHECK_MODEL_EVERY == 0)

    def _tainted(self, place: str) -> bool:
        return self._tainted_gradients if places.is_gradient(place) else self._tainted_inputs

    @cached_property
    def _tainted_inputs(self) -> bool:
        return not _all_finite(operand for _, operand in self.call.operands())

    @cached_property
    def _tainted_gradients(self) -> bool:
        return self._tainted_inputs or not _all_finite(self.call.gradients.values())

    @cached_property
    def _undefined_derivative(self) -> bool:
        if any(own.values.double().isnan().any() for _, own in self.call.operands()):
            return True
        return any(
            not want.to(self.expected.dtypes[place]).double().isfinite().all()
            for place, want in self.expected.results.items()
            if not places.is_gradient(place)
        )

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.call.dtype, self.precision, self.call.has_float8)


def _all_finite(operands: Iterable[Operand]) -> bool:
    each = [operand.values.double().isfinite().all() for operand in operands]
    return not each or bool(torch.stack(each).all())
