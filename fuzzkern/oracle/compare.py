"""Compares a kernel's values with the reference's: a cheap test first, then an error budget.

The budget comes from witnesses, which are runs of the reference with rounding noise added.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuzzkern.harness.target import Target
from fuzzkern.model import places
from fuzzkern.model.clock import Clock
from fuzzkern.oracle import rough, subnormals
from fuzzkern.oracle.budget_estimator import BudgetEstimator
from fuzzkern.oracle.elements import Mismatch, Pair, drifts
from fuzzkern.oracle.noise import STYLES, Arithmetic
from fuzzkern.oracle.taint import CallTaint, is_tainted, judged_error
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.device_checks import Gap
from fuzzkern.runtime.memory import read_all
from fuzzkern.runtime.reference.expected import Expected

_ORDINARY = 2.0**10
"""An input is ordinary if its largest element is within this factor of 1, or it is all zeros."""
_CHECK_MODEL_EVERY = 8


@dataclass
class Comparison:
    """What comparing the results of one call found."""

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
    """Compares the results of one call, once."""

    target: Target
    call: Call
    expected: Expected
    clock: Clock
    precision: str | None
    final: bool
    """Take no short cut: this answer decides whether there is a finding."""
    lenient: bool = False
    """Spend no witness on a result that is roughly right."""
    _comparison: Comparison = field(default_factory=Comparison, init=False)

    def compare(
        self, results: Mapping[str, torch.Tensor | None], gaps: Mapping[str, Gap]
    ) -> Comparison:
        """`gaps` has the cheap test's answer for results that a `DeviceChecker` has read."""
        comparison, suspects = self._comparison, []
        for place, got in results.items():
            if got is None or not got.numel() or place not in self.expected.results:
                continue
            want, dtype = self.expected.results[place], self.expected.dtypes[place]
            if (gap := gaps.get(place)) and gap.over_rounding <= 1:
                comparison.ratio = max(comparison.ratio, gap.over_rounding)
                continue
            if gap and self.lenient and rough.admits(gap, place, got.dtype, self._arithmetic):
                continue
            pair = Pair(place, got, want, dtype, self._arithmetic.roundoff)
            if not gap and (ratio := float((pair.gap / pair.rounding).max())) <= 1:
                comparison.ratio = max(comparison.ratio, ratio)
            else:
                suspects.append(pair)
        if self.lenient:
            near = self._roughly_right({pair: pair.gap for pair in suspects})
            suspects = [pair for pair in suspects if pair not in near]
        if suspects:
            self._errors = {p: judged_error(p, self.target.waive, self._taint) for p in suspects}
            self._result_count = len(results)
            for stage in self.STAGES:
                stage(self)
        return comparison

    def _excuse_quotients(self) -> None:
        """Where the reference computes 0 / 0 it has no answer, so any finite value passes."""
        defined, errors = None, self._errors

        def is_floating(pair: Pair) -> bool:
            return self.expected.results[pair.place].is_floating_point()

        def where_undefined(pair: Pair) -> torch.Tensor:
            return (
                pair.want.isnan() & pair.got.isfinite() if is_floating(pair) else errors[pair] > 0
            )

        outputs = [pair for pair in errors if not places.is_gradient(pair.place)]
        has_undefined = read_all([where_undefined(pair).any() for pair in outputs])
        for pair in itertools.compress(outputs, has_undefined):
            error, undefined = errors[pair], where_undefined(pair)
            defined = self._witnesses.with_defined_quotients() if defined is None else defined
            if (other := defined.get(pair.place)) is None or other.shape != error.shape:
                continue
            if is_floating(pair):
                errors[pair] = error.masked_fill(undefined & ~other.isnan(), 0)
            elif not self._taint.inputs:  # The NaN has been cast to some integer.
                errors[pair] = error.masked_fill(other.double() == pair.got, 0)

    def _estimate_budgets(self) -> None:
        errors, comparison = self._errors, self._comparison
        comparison.drift = max(drifts(errors))
        near = self._roughly_right(errors)
        judged = {p: error for p, error in errors.items() if not (self.lenient and p in near)}
        self._estimator = estimator = BudgetEstimator(self._witnesses, judged, near, self.final)
        estimator.run()
        comparison.excused = estimator.excused
        comparison.ratio = max([comparison.ratio, *estimator.ratios.values()])

    def _check_model(self) -> None:
        """Checks the harness's declared `witness` against its reference, on some cases."""
        witnesses, comparison = self._witnesses, self._comparison
        due = self.final or (not self.lenient and self.call.seed % _CHECK_MODEL_EVERY == 0)
        if self.target.witness and witnesses.count and due:
            comparison.unsettled = witnesses.check_model()
        comparison.witnesses, comparison.cost = witnesses.count, witnesses.cost

    def _find_mismatches(self) -> None:
        """Lists the elements outside their budgets, except for a gradient taken at a kink."""
        budgets = self._exceeded_budgets()
        gradients = {
            p.place: budget for p, budget in budgets.items() if places.is_gradient(p.place)
        }
        kinks = self._witnesses.kinks(gradients) if gradients else set()
        for pair, budget in budgets.items():
            wrong = self._errors[pair] > budget
            for kind, where in pair.kinds(is_tainted(pair.place, self._taint)).items():
                if not (found := pair.mismatch(kind, wrong & where, budget)):
                    continue
                if kind == "value" and pair.place in kinks:
                    self._comparison.undecidable = "a gradient is taken at a tie or a kink"
                elif kind == "value" and self._estimator.is_chaotic(pair):
                    self._comparison.undecidable = "rounding sends a few elements far off at random"
                else:
                    self._comparison.mismatches.append(found)

    def _find_flushed_subnormals(self) -> None:
        """Such a mismatch goes first, and replaces a wrong value in the same result."""
        comparison, suspects = self._comparison, list(self._errors)
        flushed = subnormals.mismatch(suspects, self._witnesses)
        if flushed and self.target.native:
            self._witnesses.add_native()
            flushed = subnormals.mismatch(suspects, self._witnesses)
            comparison.excused |= not flushed
        if flushed:
            replaced = flushed.place, "value"
            others = (m for m in comparison.mismatches if (m.place, m.kind) != replaced)
            comparison.mismatches = [flushed, *others]

    def _note_undecidable(self) -> None:
        """Says so if a result passed only because overflow, NaN or Inf left it with no bound."""
        if not self._witnesses.count:
            return
        errors, estimator, comparison = self._errors, self._estimator, self._comparison
        spreads = self._witnesses.spreads
        overflowed = [pair for pair in errors if spreads[pair.place].overflowed]
        are_infinite = [spreads[p.place].deviation.isinf().all() for p in estimator.errors]
        boundless = itertools.compress(estimator.errors, read_all(are_infinite))
        if len(overflowed) == self._result_count or any(
            (errors[pair] > estimator.budget(pair)).any() for pair in overflowed
        ):
            comparison.undecidable = "an intermediate of the reference nears its format's maximum"
        elif any((errors[pair] > pair.tolerance).any() for pair in boundless):
            comparison.undecidable = "rounding decides where NaN and Inf are"

    STAGES = (
        _excuse_quotients,
        _estimate_budgets,
        _check_model,
        _find_mismatches,
        _find_flushed_subnormals,
        _note_undecidable,
    )
    """What happens, in order, to the results that fail the cheap test."""

    def _exceeded_budgets(self) -> dict[Pair, torch.Tensor]:
        """The budget of each result that is outside it. If too few witnesses ran to give one, only
        a gross error counts, and a smaller one leaves the comparison unsettled."""
        estimator, witnesses = self._estimator, self._witnesses
        too_few = witnesses.failures and witnesses.count - witnesses.failures < len(STYLES)
        unbudgeted, reason = estimator.dropped, "the witnesses are too slow at this size"
        if witnesses.failure and (too_few or self.target.native):
            unbudgeted, reason = [*unbudgeted, *estimator.over_budget], witnesses.failure
        budgets = {p: estimator.budget(p) for p in estimator.over_budget if p not in unbudgeted}
        if unbudgeted and (input_size := _ordinary_input_size(self.call)) is not None:
            witnesses.add_native()  # If the case is ill-conditioned, this is likely to show it.
            floor = rough.ROUNDOFFS * self._arithmetic.roundoff * input_size
            for pair in unbudgeted:
                share = max(rough.GROSS, rough.share(pair.place, self._arithmetic))
                budget = estimator.budget(pair) + (share * pair.largest).clamp(min=floor)
                if (self._errors[pair] > budget).any():
                    budgets[pair] = budget
        if any(pair not in budgets for pair in unbudgeted):
            self._comparison.unsettled = reason
        return budgets

    def _roughly_right(self, errors: Mapping[Pair, torch.Tensor]) -> set[Pair]:
        """The results whose errors are all small beside their largest element. It waits for the
        device once, since waits limit the rate of several workers on one GPU."""
        answers = {}
        for pair, error in errors.items():
            if not self.final and pair.limits:
                answers[pair] = (error <= rough.limit(pair, pair.largest, self._arithmetic)).all()
        return set(itertools.compress(answers, read_all([*answers.values()])))

    @cached_property
    def _taint(self) -> CallTaint:
        return CallTaint(self.call, self.expected)

    @cached_property
    def _witnesses(self) -> Witnesses:
        return Witnesses(self.target, self.call, self.expected, self._arithmetic, self.clock)

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.call.dtype, self.precision, self.call.has_float8)


def _ordinary_input_size(call: Call) -> float | None:
    """The largest floating input element, or None unless every input is ordinary."""
    given = [*(x for _, x in call.operands()), *call.gradients.values()]
    floats = (x.values for x in given if x.values.is_floating_point() and x.values.numel())
    sizes = read_all([values.double().abs().max() for values in floats])
    ordinary = all(size == 0 or 1 / _ORDINARY <= size <= _ORDINARY for size in sizes)
    return max(sizes, default=0.0) if ordinary else None
