"""The corpus entries that are most worth mutating: those that reach what fresh cases do not."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fuzzkern.cases.case import Case

_REWEIGH_EVERY = 16
_PATIENCE = 100
"""Hits on a feature that halve its pull, so that a dead end gives way."""
_LEAST_CHANCE = 0.1
"""The next branch may test the same dim as the last."""
_DRAWS = 8


@dataclass
class Entry:
    """A case, and which of its parts can change without losing its rarest feature."""

    case: Case
    features: Collection[str]
    rarest: str = ""
    tried: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)

    def step(self, mutate: Callable[[Case], Case], rng: random.Random) -> Case:
        for _ in range(_DRAWS):
            child = mutate(self.case)
            chances = ((self.kept[p] + 1) / (self.tried[p] + 1) for p in self._changed(child))
            if rng.random() < max(min(chances, default=1), _LEAST_CHANCE):
                break
        return child

    def learn(self, child: Case, features: Collection[str]) -> None:
        if len(changed := self._changed(child)) == 1:
            self.tried.update(changed)
            self.kept.update(changed if self.rarest in features else ())

    def _changed(self, child: Case) -> list[str]:
        before, after = _parts(self.case), _parts(child)
        return [name for name in before if before[name] != after.get(name)]


def _parts(case: Case) -> dict[str, object]:
    parts = {"the dtype": case.dtype, "the config": case.config, "the gradients": case.grad}
    return {**parts, **case.dims, **case.scalars, **case.cuts}


class Frontier:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._hits: Counter[str] = Counter()
        self._fresh_hits: Counter[str] = Counter()
        self._weights: list[float] = []
        self._cases = 0
        self.promise = 0.0
        """From 0 to 1: the pull of the best entry."""

    def add(self, case: Case, features: Collection[str]) -> None:
        self._entries.append(Entry(case, sorted(features)))
        self._weights = []

    def observe(self, features: Collection[str], fresh: bool) -> None:
        self._hits.update(features)
        if fresh:
            self._fresh_hits.update(features)
        self._cases += 1
        if self._cases % max(_REWEIGH_EVERY, len(self._entries)) == 0:
            self._weights = []

    def pick(self, rng: random.Random) -> Entry | None:
        if not self._entries:
            return None
        if not self._weights:
            for entry in self._entries:
                entry.rarest = max(entry.features, key=self._pull)
            pulls = [self._pull(entry.rarest) for entry in self._entries]
            self._weights, self.promise = list(itertools.accumulate(pulls)), max(pulls)
        return rng.choices(self._entries, cum_weights=self._weights)[0]

    def _pull(self, feature: str) -> float:
        return 1 / (1 + self._fresh_hits[feature]) / (1 + self._hits[feature] / _PATIENCE)
