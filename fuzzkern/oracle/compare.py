"""The value oracle: a cheap test, then witnesses until the error is explained or cannot be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuzzkern.harness.target import Target
from fuzzkern.model import places
from fuzzkern.model.clock import Clock
from fuzzkern.model.gates import GATES
from fuzzkern.oracle import subnormals
from fuzzkern.oracle.budget_estimator import BudgetEstimator
from fuzzkern.oracle.elements import Mismatch, Pair
from fuzzkern.oracle.noise import STYLES, Arithmetic
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.reference.expected import Expected

_ROUGH_ROUNDOFFS, _ROUGH_NARROW_ROUNDOFFS = 1024, 16
_GROSS = 2.0**-5
"""An error of this share of a result's largest element is never roughly right."""
_ORDINARY = 2.0**10
"""An input is ordinary if its largest element is within this factor of 1, or it is all zeros."""
_CHECK_MODEL_EVERY = 8


@dataclass
class Comparison:
    mismatches: list[Mismatch] = field(default_factory=list)
    undecidable: str = ""
    """Why some result has no float32 answer to be judged by, if that let it pass."""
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
            self._investigate(suspects, comparison, len(results))
        return comparison

    def _investigate(self, suspects: list[Pair], comparison: Comparison, results: int) -> None:
        witnesses = Witnesses(self.target, self.call, self.expected, self._arithmetic, self.clock)
        errors = {pair: self._judged_error(pair) for pair in suspects}
        self._excuse_quotients(errors, witnesses)
        comparison.drift = max(pair.drift(error) for pair, error in errors.items())

        rough = self._roughly_right(errors)
        heard = {pair: own for pair, own in errors.items() if not (self.lenient and pair in rough)}
        hearing = BudgetEstimator(witnesses, heard, self.final, self.expected.cost)
        hearing.call_ordinary(rough, has_model=bool(self.target.witness))
        hearing.call_literal()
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
            comparison.unsettled = witnesses.check_model()
        comparison.witnesses, comparison.cost = witnesses.count, witnesses.cost
        comparison.ratio = max([comparison.ratio, *hearing.ratios.values()])

        budgets = self._budgets(hearing, witnesses, errors, comparison)
        gradients = {p.place: own for p, own in budgets.items() if places.is_gradient(p.place)}
        kinks = witnesses.kinks(gradients) if gradients else set()
        for pair, budget in budgets.items():
            wrong = errors[pair] > budget
            for kind, where in pair.kinds(self._tainted(pair.place)).items():
                if not (found := pair.mismatch(kind, wrong & where, budget)):
                    continue
                if kind == "value" and pair.place in kinks:
                    comparison.undecidable = "a gradient is taken at a tie or a kink"
                else:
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
        spreads = {pair: witnesses.spreads[pair.place] for pair in suspects}
        overflowed = [pair for pair, spread in spreads.items() if spread.overflowed]
        boundless = (pair for pair in heard if spreads[pair].deviation.isinf().all())
        if len(overflowed) == results or any(
            (errors[pair] > hearing.budget(pair)).any() for pair in overflowed
        ):
            comparison.undecidable = "an intermediate of the reference nears its format's maximum"
        elif any((errors[pair] > pair.tolerance).any() for pair in boundless):
            comparison.undecidable = "rounding decides where NaN and Inf are"

    def _budgets(
        self,
        hearing: BudgetEstimator,
        witnesses: Witnesses,
        errors: Mapping[Pair, torch.Tensor],
        comparison: Comparison,
    ) -> dict[Pair, torch.Tensor]:
        """Of the results that are outside them. One that too few witnesses have spoken for is
        held only to a gross error, and is otherwise unsettled."""
        too_few = witnesses.failures and witnesses.count - witnesses.failures < len(STYLES)
        unheard = hearing.dropped
        reason = "the witnesses are too slow at this size"
        if witnesses.failure and (too_few or self.target.native):
            unheard, reason = [*unheard, *hearing.open], witnesses.failure
        budgets = {pair: hearing.budget(pair) for pair in hearing.open if pair not in unheard}
        if unheard and self._input_size is not None:
            witnesses.add_native()  # If the case is ill-conditioned, this is likely to show it.
            for pair in unheard:
                floor = _ROUGH_ROUNDOFFS * self._arithmetic.roundoff * self._input_size
                share = max(_GROSS, self._rough_share(pair))
                budget = hearing.budget(pair) + (share * _largest(pair)).clamp(min=floor)
                if (errors[pair] > budget).any():
                    budgets[pair] = budget
        if any(pair not in budgets for pair in unheard):
            comparison.unsettled = reason
        return budgets

    def _excuse_quotients(self, errors: dict[Pair, torch.Tensor], witnesses: Witnesses) -> None:
        """Where the reference computes 0 / 0 it has no answer, so any finite value passes."""
        defined = None
        for pair, error in errors.items():
            floating = self.expected.results[pair.place].is_floating_point()
            doubtful = pair.want.isnan() & pair.got.isfinite() if floating else error > 0
            if places.is_gradient(pair.place) or not doubtful.any():
                continue
            defined = witnesses.with_defined_quotients() if defined is None else defined
            if (other := defined.get(pair.place)) is None or other.shape != error.shape:
                continue
            if floating:
                errors[pair] = error.masked_fill(doubtful & ~other.isnan(), 0)
            elif not self._tainted_inputs:  # The NaN has been cast to some integer.
                errors[pair] = error.masked_fill(other.double() == pair.got, 0)

    def _roughly_right(self, errors: Mapping[Pair, torch.Tensor]) -> set[Pair]:
        """Those whose errors are all small beside their largest element. It waits for the device
        once, since with several workers on a GPU it is the waits that limit the rate."""
        answers = {}
        for pair, error in errors.items():
            if not self.final and pair.limits:
                share = min(self._rough_share(pair) + 2 * pair.limits.roundoff, _GROSS)
                answers[pair] = (error <= pair.rounding.maximum(share * _largest(pair))).all()
        passed = torch.stack([*answers.values()]).tolist() if answers else []
        return set(itertools.compress(answers, passed))

    def _rough_share(self, pair: Pair) -> float:
        """The error to expect of a sound kernel, as a share of a result's largest element."""
        arithmetic = self._arithmetic
        saved = arithmetic.saved if places.is_gradient(pair.place) else None
        narrow = arithmetic.operands or arithmetic.convolved or saved
        share = _ROUGH_ROUNDOFFS * arithmetic.roundoff
        return share + (_ROUGH_NARROW_ROUNDOFFS * narrow.roundoff if narrow else 0)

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
            not _fits(want, self.expected.dtypes[place])
            for place, want in self.expected.results.items()
            if not places.is_gradient(place)
        )

    @cached_property
    def _input_size(self) -> float | None:
        """The largest floating input element, or None unless every input is ordinary."""
        given = [*(x for _, x in self.call.operands()), *self.call.gradients.values()]
        floats = (x.values for x in given if x.values.is_floating_point() and x.values.numel())
        sizes = [float(values.double().abs().max()) for values in floats]
        ordinary = all(size == 0 or 1 / _ORDINARY <= size <= _ORDINARY for size in sizes)
        return max(sizes, default=0.0) if ordinary else None

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.call.dtype, self.precision, self.call.has_float8)


def _all_finite(operands: Iterable[Operand]) -> bool:
    each = [operand.values.double().isfinite().all() for operand in operands]
    return not each or bool(torch.stack(each).all())


def _largest(pair: Pair) -> torch.Tensor:
    return pair.want.abs().nan_to_num_(0, 0).max()


def _fits(want: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether all of it is finite in `dtype`. A cast cannot tell, since float8's may saturate."""
    if not (dtype.is_floating_point and want.is_floating_point()):
        return bool(want.isfinite().all())
    info = torch.finfo(dtype)
    return bool((want.double().abs() / (1 + info.eps / 4) < info.max).all())
