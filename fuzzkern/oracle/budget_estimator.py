"""Decides which witnesses to call for one case, and stops once its errors are explained."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

import torch

from fuzzkern.model import places
from fuzzkern.model.trace import TooCostly
from fuzzkern.oracle.elements import Pair
from fuzzkern.oracle.noise import LEANING, MARGIN, RECOMPUTING, STYLES, Style
from fuzzkern.oracle.witness import MODEL_TURNS, Witnesses

_MOST_WITNESSES = 4 * len(STYLES)
"""A threshold that noise crosses half the time is then missed about once in a billion."""
_TIE_WITNESSES = 192
"""A quantiser's result may need two ties to fall apart, which one witness in ten brings about."""
_OBVIOUS = 2.0
"""An error this many times its budget makes a suspect after one round of styles."""
_WITNESS_ALLOWANCE, _REFERENCES_A_ROUND = 1.5e6, 100
"""What a search's witnesses may cost for one case: estimated microseconds, and on top of them a
round of styles, unless it was a fast reference that ran."""
_FEW, _FLAT = 0.01, 16.0


class BudgetEstimator:
    def __init__(
        self,
        witnesses: Witnesses,
        errors: Mapping[Pair, torch.Tensor],
        final: bool,
        reference_cost: float,
    ) -> None:
        self._witnesses, self._errors, self._final = witnesses, errors, final
        self._allowance = _WITNESS_ALLOWANCE + _REFERENCES_A_ROUND * reference_cost
        self.ratios: dict[Pair, float] = {}
        self.open = list(errors)
        """The results that are still outside their budgets."""
        self.dropped: list[Pair] = []
        """Those that a cost limit left with no budget, though they are not roughly right."""
        self.update()

    def budget(self, pair: Pair) -> torch.Tensor:
        return pair.tolerance + MARGIN * self._witnesses.spreads[pair.place].deviation

    def update(self) -> None:
        """Call this after each new witness. It waits for the device once."""
        ratios = [self._ratio(pair) for pair in self.open]
        self.ratios |= zip(self.open, torch.stack(ratios).tolist() if ratios else (), strict=True)
        self.open = [pair for pair in self.open if self.ratios[pair] > 1]

    def call_ordinary(self, rough: Set[Pair], has_model: bool) -> None:
        """A search does not wait for slow witnesses on results that are `rough`ly right."""
        witnesses = self._witnesses
        one_round = MODEL_TURNS + 2 if has_model else len(STYLES)
        while self.open and witnesses.count < _MOST_WITNESSES:
            heard = witnesses.count - witnesses.failures
            obvious = heard >= one_round and max(self.ratios.values()) > _OBVIOUS
            if obvious and not self._final:
                return
            seen_all = witnesses.count >= len(STYLES)
            may_stop = not self._final and (seen_all or set(self.open) <= rough)
            try:
                witnesses.add(self._worst_gradient > 0, self._allowance if may_stop else math.inf)
            except TooCostly:
                kept = [p for p in self.open if seen_all and self.ratios[p] > _OBVIOUS]
                self.dropped = [p for p in self.open if p not in kept and p not in rough]
                self.open = kept
                return
            self.update()

    def call_literal(self) -> None:
        """Noise does not make unequal values equal, as a real cast down does."""
        if self.open and self._witnesses.casts:
            self._witnesses.add_extra(Style(), self._worst_gradient > 0, literal=True)
            self.update()

    def call_held(self) -> None:
        if self.open:
            self._witnesses.add_held()
            self.update()

    def call_leaning(self) -> None:
        """If few elements are wrong, or their budget is far too small to be a product's."""
        if any(self._few_are_wrong(pair) or self.ratios[pair] > _FLAT for pair in self.open):
            for style in LEANING:
                self._call(style)

    def call_for_ties(self) -> None:
        for _ in range(_TIE_WITNESSES if self._witnesses.rounds else 0):
            worthwhile = self._final or all(map(self._few_are_wrong, self.open))
            if not (self.open and worthwhile) or self._witnesses.cost > 2 * self._allowance:
                return
            self._call(Style())

    def call_recomputing(self) -> None:
        before = self._worst_gradient
        for turn, style in enumerate(RECOMPUTING):
            hopeless = turn >= 2 and self._worst_gradient > max(before / 2, _FLAT)
            if not self._worst_gradient or (hopeless and not self._final):
                return
            self._call(style)

    def _call(self, style: Style) -> None:
        self._witnesses.add_extra(style, gradients=self._worst_gradient > 0)
        self.update()

    def _ratio(self, pair: Pair) -> torch.Tensor:
        if self._witnesses.spreads[pair.place].overflowed:
            return self._errors[pair].new_zeros(())
        return (self._errors[pair] / self.budget(pair)).nan_to_num(0, 1e30).max()

    def _few_are_wrong(self, pair: Pair) -> bool:
        return bool((self._errors[pair] > self.budget(pair)).double().mean() < _FEW)

    @property
    def _worst_gradient(self) -> float:
        return max((self.ratios[p] for p in self.open if places.is_gradient(p.place)), default=0)
