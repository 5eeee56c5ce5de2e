"""The corpus entries that are most worth mutating: those that reach what fresh cases do not."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Collection

from fuzzkern.cases.case import Case

_REWEIGH_EVERY = 16
_PATIENCE = 100
"""Hits on a feature that halve its pull, so that a dead end gives way."""


class Frontier:
    def __init__(self) -> None:
        self._entries: list[tuple[Case, Collection[str]]] = []
        self._hits: Counter[str] = Counter()
        self._fresh_hits: Counter[str] = Counter()
        self._weights: list[float] = []
        self._cases = 0

    def add(self, case: Case, features: Collection[str]) -> None:
        self._entries.append((case, features))
        self._weights = []

    def observe(self, features: Collection[str], fresh: bool) -> None:
        self._hits.update(features)
        if fresh:
            self._fresh_hits.update(features)
        self._cases += 1
        if self._cases % max(_REWEIGH_EVERY, len(self._entries)) == 0:
            self._weights = []

    def pick(self, rng: random.Random) -> Case | None:
        if not self._entries:
            return None
        if not self._weights:
            pulls = (max(map(self._pull, features)) for _, features in self._entries)
            self._weights = list(itertools.accumulate(pulls))
        return rng.choices(self._entries, cum_weights=self._weights)[0][0]

    def _pull(self, feature: str) -> float:
        return 1 / (1 + self._fresh_hits[feature]) / (1 + self._hits[feature] / _PATIENCE)
