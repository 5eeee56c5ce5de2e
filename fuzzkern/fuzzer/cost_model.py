"""Keeps costly cases from taking most of the run, on whatever device and kernel it is.

Cost is counted work in estimated microseconds, never measured time, so that a seed repeats on a
busy machine.
"""

from __future__ import annotations

import math
import operator
import random
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.shapes import Dims

_DRAWS = 30
_REFIT_EVERY = 64
_HISTORY_CASES = 512
_CHEAP = 2.5
"""A case within this factor of the cheap ones is always run."""
_START_ELEMENTS = 2**14
_START_ALLOWANCE = 2e6
_MAX_ALLOWANCE = 2e7
_LONG_SHOT_EXCESS = 30
_LONG_SHOT_ELEMENTS = 2**21
_LONG_SHOT_SHARE = 0.1
_LONG_SHOT_ALLOWANCE = 3e4
_FAR_SHARE = 0.1
_WITNESS_SHARE = 0.4


class CostModel:
    """Predicts a case's cost from its dims, and runs it with a chance inverse to that cost.

    Each region of shapes then gets time, rather than cases, in proportion to how often it is drawn.
    A share of the time goes to long shots: cases too costly to finish, which are started all the
    same, because a launch that is too large, or an assertion, fails at once.
    """

    def __init__(
        self, domain: Domain, history: Sequence[tuple[list[float], float]] = (), far_cost: float = 0
    ) -> None:
        """`far_cost` is what strides past 2^31 add to a case. They too get a share of the time."""
        self._domain, self._far_cost = domain, far_cost
        self.history = deque(history, _HISTORY_CASES)
        self._spent = sum(cost for _, cost in history)
        self._spent_on_long_shots = self._spent_on_far = self._spent_on_witnesses = 0.0
        self._long_shot: Dims | None = None
        self._weights: list[float] = []
        self._cheap = 1.0
        self._recorded = len(history)
        self.takes_long_shots, self.witness_share = True, _WITNESS_SHARE
        self.far_must_wait: Callable[[], bool] = lambda: False
        """Whether another process is using the memory that strides past 2^31 need."""
        self._refit()

    def choose(self, draw: Callable[[], Case], rng: random.Random) -> Case:
        """Draws cases until one is accepted; failing that, returns the cheapest."""
        refused: list[tuple[float, int, Case]] = []
        for attempt in range(_DRAWS):
            case = draw()
            if self._far_cost and case.is_far and not self._can_afford_far():
                case = case.brought_near()
            excess = self._excess(case.dims)
            if rng.random() * excess <= 1 and excess * self._cheap <= self._usual_allowance:
                return case
            if excess > _LONG_SHOT_EXCESS and self._can_afford_long_shot(case.dims):
                self._long_shot = case.dims
                return case
            refused.append((excess, attempt, case))
        return min(refused)[2]

    def is_long_shot(self, case: Case) -> bool:
        return case.dims == self._long_shot

    def allowance(self, case: Case) -> float:
        """The cost at which to abandon the case."""
        if self.is_long_shot(case):
            return _LONG_SHOT_ALLOWANCE + 2 * self._cheap
        return self._usual_allowance

    @property
    def can_afford_witnesses(self) -> bool:
        return self._spent_on_witnesses <= self.witness_share * self._spent

    def record(self, case: Case, cost: float, finished: bool, witness_cost: float = 0) -> None:
        """Learns what the case cost, of which `witness_cost` is a part."""
        self._spent_on_witnesses += witness_cost
        is_long_shot, self._long_shot = self.is_long_shot(case), None
        self._spent_on_far += self._far_cost * case.is_far
        if is_long_shot:
            self._spent_on_long_shots += cost
            if not finished:
                return
        self.history.append((self._terms(case.dims), cost))
        self._spent += cost
        self._recorded += 1
        if self._recorded.bit_count() <= 2 or self._recorded % _REFIT_EVERY == 0:
            self._refit()

    @property
    def _usual_allowance(self) -> float:
        """The cost limit of a case. It starts low, so that the first findings come early."""
        return max(min(_START_ALLOWANCE + self._spent / 20, _MAX_ALLOWANCE), 10 * self._cheap)

    def _can_afford_far(self) -> bool:
        return self._spent_on_far <= _FAR_SHARE * self._spent and not self.far_must_wait()

    def _can_afford_long_shot(self, dims: Dims) -> bool:
        within_share = self._spent_on_long_shots < _LONG_SHOT_SHARE * self._spent
        return (
            self.takes_long_shots
            and within_share
            and self._domain.elements(dims) <= _LONG_SHOT_ELEMENTS
        )

    def _excess(self, dims: Dims) -> float:
        """Predicted cost as a multiple of what is always affordable."""
        if not self._weights:
            return self._domain.elements(dims) / _START_ELEMENTS
        predicted = sum(map(operator.mul, self._terms(dims), self._weights))
        return math.exp(min(predicted, 50)) / self._cheap

    def _terms(self, dims: Dims) -> list[float]:
        # Cost is flat up to a tile or so and a power law beyond; each knee allows for one size.
        logs = [math.log1p(dims[n] / knee) for n in self._domain.free_dims for knee in (1, 64)]
        return [1.0, math.log1p(self._domain.elements(dims) / 2**15), *logs]

    def _refit(self) -> None:
        if len(self.history) < 4:
            return
        terms = np.array([row for row, _ in self.history])
        costs = np.log([max(cost, 1.0) for _, cost in self.history])
        # Ridge regression towards "cost grows with the number of elements".
        prior = np.zeros(terms.shape[1])
        prior[1] = 1
        ridge = np.diag([1e-6, *np.full(len(prior) - 1, 0.5)])
        fitted = np.linalg.solve(terms.T @ terms + ridge, terms.T @ costs + ridge @ prior)
        self._weights = fitted.tolist()
        self._cheap = _CHEAP * math.exp(np.quantile(costs, 0.3))
