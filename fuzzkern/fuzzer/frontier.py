"""The corpus entries that are most worth mutating: those that reach what fresh cases do not."""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fuzzkern.model.case import Case

_REWEIGH_EVERY = 16
_HALVING_HITS = 100
"""Hits on a feature that halve its weight, so that a dead end is given up."""
_LEAST_CHANCE = 0.1
"""Of keeping any mutation: the next branch may test the same dim as the last."""
_DRAWS = 8
_MOST_VARIANTS = 4


@dataclass
class Entry:
    """A case, and which of its parts can change without losing its rarest feature."""

    case: Case
    features: Collection[str]
    rarest: str = ""
    tried: Counter[str] = field(default_factory=Counter)
    kept: Counter[str] = field(default_factory=Counter)
    variants: deque[Case] = field(default_factory=lambda: deque(maxlen=_MOST_VARIANTS))
    """Other sizes that have the feature. The first to reach a branch may be too small for a
    mistake there to show, or be more than one step from the next branch."""

    def parent(self, rng: random.Random) -> Case:
        return rng.choice((self.case, self.case, *self.variants))

    def step(self, parent: Case, mutate: Callable[[Case], Case], rng: random.Random) -> Case:
        """Mutates the parent, preferring changes that have kept the rarest feature before."""
        for _ in range(_DRAWS):
            child = mutate(parent)
            change = _change(parent, child)
            chance = (self.kept[change] + 1) / (self.tried[change] + 1)
            if rng.random() < max(chance, _LEAST_CHANCE):
                break
        return child

    def learn(self, parent: Case, child: Case, features: Collection[str]) -> None:
        if change := _change(parent, child):
            self.tried[change] += 1
            if self.rarest in features:
                self.kept[change] += 1
                self.variants.append(child)


def _change(parent: Case, child: Case) -> str:
    before, after = _parts(parent), _parts(child)
    return ", ".join(name for name in before if before[name] != after.get(name))


def _parts(case: Case) -> dict[str, object]:
    parts = {"the dtype": case.dtype, "the config": case.config, "the gradients": case.grad}
    return {**parts, **case.dims, **case.scalars, **case.cuts, **case.extras}


class Frontier:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._hits: Counter[str] = Counter()
        self._fresh_hits: Counter[str] = Counter()
        self._weights: list[float] = []
        self._cases = 0
        self.promise = 0.0
        """From 0 to 1: the weight of the best entry."""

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
                entry.rarest = max(entry.features, key=self._rarity)
            rarities = [self._rarity(entry.rarest) for entry in self._entries]
            self._weights, self.promise = list(itertools.accumulate(rarities)), max(rarities)
        return rng.choices(self._entries, cum_weights=self._weights)[0]

    def _rarity(self, feature: str) -> float:
        return 1 / (1 + self._fresh_hits[feature]) / (1 + self._hits[feature] / _HALVING_HITS)
