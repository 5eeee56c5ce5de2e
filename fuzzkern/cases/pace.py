"""Keeps costly cases from eating the run, on whatever device and kernel it is.

Cost is counted work, never measured time, so that a seed repeats on a busy machine.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from fuzzkern.cases.case import Case
from fuzzkern.spec.domain import Domain

_DRAWS = 30
_REFIT_EVERY = 8
_CHEAP = 3.0
"""A case within this factor of the cheap ones is always run."""
_MEMORY = 256
_START_ELEMENTS = 2**14
_START_ALLOWANCE = 3e6
_MAX_ALLOWANCE = 2e7
"""Costs are estimated microseconds."""


class Pace:
    """Predicts a case's cost from its dims, and runs it with a chance inverse to that cost.

    Each region of shapes then gets time, rather than cases, in proportion to how often it is drawn.
    """

    def __init__(self, domain: Domain, history: Sequence[tuple[dict[str, int], float]] = ()):
        self._domain = domain
        self.history = list(history)
        self._recorded = 0
        self._spent = sum(cost for _, cost in history)
        self._weights: np.ndarray | None = None
        self._cheap = 1.0
        self._refit()

    @property
    def allowance(self) -> float:
        """The cost at which to abandon a case. It grows, so that the first findings come early."""
        return max(min(_START_ALLOWANCE + self._spent / 20, _MAX_ALLOWANCE), 10 * self._cheap)

    def record(self, case: Case, cost: float) -> None:
        self.history = [*self.history[-_MEMORY:], (dict(case.dims), cost)]
        self._spent += cost
        self._recorded += 1
        if self._recorded < 4 * _REFIT_EVERY or self._recorded % _REFIT_EVERY == 0:
            self._refit()

    def choose(self, draw: Callable[[], Case], rng: random.Random) -> Case:
        refused: list[tuple[float, int, Case]] = []
        for attempt in range(_DRAWS):
            case = draw()
            excess = self._excess(case)
            if rng.random() * excess <= 1 and excess * self._cheap <= self.allowance:
                return case
            refused.append((excess, attempt, case))
        return min(refused)[2]

    def _excess(self, case: Case) -> float:
        """Predicted cost as a multiple of what is always affordable."""
        if self._weights is None:
            return self._domain.elements(case.dims) / _START_ELEMENTS
        predicted = float(self._terms(dict(case.dims)) @ self._weights)
        return math.exp(min(predicted, 50)) / self._cheap

    def _terms(self, dims: dict[str, int]) -> np.ndarray:
        # Cost is flat up to a tile or so and a power law beyond; each knee allows for one size.
        logs = [math.log1p(dims[n] / knee) for n in self._domain.free_dims for knee in (1, 64)]
        return np.array([1.0, math.log1p(self._domain.elements(dims) / 2**15), *logs])

    def _refit(self) -> None:
        if len(self.history) < 4:
            return
        terms = np.array([self._terms(dims) for dims, _ in self.history])
        costs = np.log([max(cost, 1.0) for _, cost in self.history])
        # Ridge regression towards "cost grows with the number of elements".
        prior = np.zeros(terms.shape[1])
        prior[1] = 1
        ridge = np.diag([1e-6, *np.full(len(prior) - 1, 0.5)])
        self._weights = np.linalg.solve(terms.T @ terms + ridge, terms.T @ costs + ridge @ prior)
        self._cheap = _CHEAP * math.exp(np.quantile(costs, 0.3))
