"""Decides which witnesses to run for one case, and stops once their budgets cover its errors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

import torch

from fuzzkern.model import places
from fuzzkern.model.trace import TooCostly
from fuzzkern.oracle.elements import Pair
from fuzzkern.oracle.noise import LEANING, MARGIN, RECOMPUTING, STYLES, Style
from fuzzkern.oracle.witness import MODEL_TURNS, Witnesses
from fuzzkern.runtime.memory import read_all

_MOST_WITNESSES = 4 * len(STYLES)
"""A threshold that noise crosses half the time is then missed about once in a billion."""
_TIE_WITNESSES = 192
"""A quantiser's result may need two ties to fall apart, which one witness in ten brings about."""
_OBVIOUS = 2.0
"""An error this many times its budget makes a suspect after one round of styles."""
_WITNESS_ALLOWANCE, _REFERENCES_A_ROUND = 1.5e6, 100
"""What a search's witnesses may cost for one case: estimated microseconds, and on top of them a
round of styles, unless it was a fast reference that ran."""
_FEW_ELEMENTS, _FAR_OVER_BUDGET = 0.01, 16.0


class BudgetEstimator:
    """Grows the error budget of each result in `errors`, by running witnesses in `STAGES`."""

    def __init__(
        self,
        witnesses: Witnesses,
        errors: Mapping[Pair, torch.Tensor],
        rough: Set[Pair],
        final: bool,
    ) -> None:
        """`rough` has the results that are roughly right. Unless `final`, cost limits apply."""
        self._witnesses, self.errors, self._rough, self._final = witnesses, errors, rough, final
        self._allowance = _WITNESS_ALLOWANCE + _REFERENCES_A_ROUND * witnesses.expected.cost
        self._has_model = bool(witnesses.target.witness)
        self.ratios: dict[Pair, float] = {}
        self.over_budget = list(errors)
        self.dropped: list[Pair] = []
        """The results that a cost limit left with no budget, though they are not roughly right."""
        self.excused = False
        """Whether it took torch's own result to cover the errors."""
        self._escapes: dict[Pair, list[torch.Tensor]] = {pair: [] for pair in errors}
        """For each witness of the last round: how many of its elements were outside the budget that
        the earlier ones gave, and how far out the worst was."""
        self._update()

    def run(self) -> None:
        for stage in self.STAGES:
            if self.over_budget:
                stage(self)

    def budget(self, pair: Pair) -> torch.Tensor:
        return pair.tolerance + MARGIN * self._witnesses.spreads[pair.place].deviation

    def is_chaotic(self, pair: Pair) -> bool:
        """Whether the last witnesses broke the budget in as many elements as the result does, and
        as badly. Rounding then flips a few elements at random, and no budget holds for all."""
        if not self._escapes[pair]:
            return False
        counts, sizes = torch.stack(self._escapes[pair]).unbind(1)
        errors = self.errors[pair]
        wrong = errors[errors > self.budget(pair)]
        return bool((wrong.numel() <= counts.sum()) & (wrong <= MARGIN * sizes.max()).all())

    def _note_escapes(self, budgets: Mapping[Pair, torch.Tensor]) -> None:
        for pair, budget in budgets.items():
            deviation = self._witnesses.spreads[pair.place].deviation
            escaped = (deviation > budget) & deviation.isfinite()
            worst = torch.where(escaped, deviation, 0).max()
            self._escapes[pair].append(torch.stack([escaped.sum().double(), worst]))

    def _update(self) -> None:
        """Call this after each new witness. It waits for the device once."""
        ratios = [self._ratio(pair) for pair in self.over_budget]
        self.ratios |= zip(self.over_budget, read_all(ratios), strict=True)
        self.over_budget = [pair for pair in self.over_budget if self.ratios[pair] > 1]

    def _random_rounding(self) -> None:
        """Rounds of `STYLES`. A search skips slow witnesses if the results are roughly right."""
        witnesses, rough = self._witnesses, self._rough
        one_round = MODEL_TURNS + 2 if self._has_model else len(STYLES)
        while self.over_budget and witnesses.count < _MOST_WITNESSES:
            succeeded = witnesses.count - witnesses.failures
            obvious = succeeded >= one_round and max(self.ratios.values()) > _OBVIOUS
            if obvious and not self._final:
                return
            round_done = witnesses.count >= len(STYLES)
            may_stop = not self._final and (round_done or set(self.over_budget) <= rough)
            is_last_round = witnesses.count >= _MOST_WITNESSES - len(STYLES)
            budgets = {pair: self.budget(pair) for pair in self.over_budget if is_last_round}
            try:
                witnesses.add(self._worst_gradient > 0, self._allowance if may_stop else math.inf)
            except TooCostly:
                kept = [p for p in self.over_budget if round_done and self.ratios[p] > _OBVIOUS]
                self.dropped = [p for p in self.over_budget if p not in kept and p not in rough]
                self.over_budget = kept
                return
            self._note_escapes(budgets)
            self._update()

    def _real_casts(self) -> None:
        """Makes the reference's casts for real, since noise does not make unequal values equal."""
        if self._witnesses.casts:
            self._add(Style(), real_casts=True)

    def _float32_scalars(self) -> None:
        self._witnesses.add_float32_scalars()
        self._update()

    def _rounding_ties(self) -> None:
        """Many more witnesses, if the reference rounds to whole numbers."""
        if self._witnesses.rounds:
            self._witnesses.add_other_ties()
            self._update()
        for _ in range(_TIE_WITNESSES if self._witnesses.rounds else 0):
            worthwhile = self._final or all(map(self._few_are_wrong, self.over_budget))
            if not (self.over_budget and worthwhile) or self._witnesses.cost > 2 * self._allowance:
                return
            self._add(Style())

    def _biased_operands(self) -> None:
        """Narrow operands that all err one way, if few elements are wrong or the budget is far
        too small to be a product's."""
        arithmetic = self._witnesses.arithmetic
        if self._has_model or not (arithmetic.operands or arithmetic.convolved):
            return
        if any(
            self._few_are_wrong(p) or self.ratios[p] > _FAR_OVER_BUDGET for p in self.over_budget
        ):
            for style in LEANING:
                self._add(style)

    def _recomputation(self) -> None:
        """Backward passes that compute a saved value again, with another error."""
        before = self._worst_gradient
        for turn, style in enumerate(() if self._has_model else RECOMPUTING):
            hopeless = turn >= 2 and self._worst_gradient > max(before / 2, _FAR_OVER_BUDGET)
            if not self._worst_gradient or (hopeless and not self._final):
                return
            self._add(style)

    def _native_result(self) -> None:
        """In an audit, a kernel may be as far out as torch is in the same dtypes."""
        if self._witnesses.target.native:
            self._witnesses.add_native()
            self._update()
            self.excused = not self.over_budget

    STAGES = (
        _random_rounding,
        _real_casts,
        _float32_scalars,
        _rounding_ties,
        _biased_operands,
        _recomputation,
        _native_result,
    )
    """A witness's noise is seeded by how many ran before it, so the order affects the budgets."""

    def _add(self, style: Style, real_casts: bool = False) -> None:
        self._witnesses.add_extra(style, self._worst_gradient > 0, real_casts)
        self._update()

    def _ratio(self, pair: Pair) -> torch.Tensor:
        if self._witnesses.spreads[pair.place].overflowed:
            return self.errors[pair].new_zeros(())
        return (self.errors[pair] / self.budget(pair)).nan_to_num(0, 1e30).max()

    def _few_are_wrong(self, pair: Pair) -> bool:
        return bool((self.errors[pair] > self.budget(pair)).double().mean() < _FEW_ELEMENTS)

    @property
    def _worst_gradient(self) -> float:
        ratios = (self.ratios[p] for p in self.over_budget if places.is_gradient(p.place))
        return max(ratios, default=0)
