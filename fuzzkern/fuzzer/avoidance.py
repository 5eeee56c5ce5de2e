"""Steers the search away from cases that would only fail as many have already.

A failing case is costly, and can hide every other bug. So once failures take a good part of the
search, a case with a trait that nearly always fails is usually drawn again. Some such cases still
run, since a worse bug may need the same trait.
"""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Callable, Iterable

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case

_WINDOW, _REVIEW_EVERY = 256, 32
"""Recent cases that are remembered, and how often their traits are counted."""
_FAILING_SHARE = 0.25
"""Of those. Below this nothing is avoided, and nothing is counted."""
_LEAST_CASES, _NEARLY_ALWAYS = 8, 0.8
_KEPT_SHARE, _DRAWS = 0.1, 8
_MODULI = (2, 8, 16, 32, 64, 128)

Trait = tuple[object, ...]


class Avoidance:
    def __init__(self, domain: Domain) -> None:
        self._domain, self._cases = domain, 0
        self._recent: deque[tuple[Case, bool]] = deque(maxlen=_WINDOW)
        self._doomed: set[Trait] = set()

    def recall(self, passed: Iterable[Case], failed: Iterable[Case]) -> None:
        """Takes cases that earlier workers ran."""
        self._recent += [*((case, False) for case in passed), *((case, True) for case in failed)]
        self._review()

    def record(self, case: Case, failed: bool) -> None:
        self._recent.append((case, failed))
        self._cases += 1
        if self._cases % _REVIEW_EVERY == 0:
            self._review()

    def steered(self, draw: Callable[[], Case], rng: random.Random) -> Case:
        """Calls `draw` until it gives a case that may teach something, or a few times."""
        case = draw()
        if self._doomed and rng.random() > _KEPT_SHARE:
            for _ in range(_DRAWS):
                if self._doomed.isdisjoint(self._traits(case)):
                    break
                case = draw()
        return case

    def _review(self) -> None:
        self._doomed, failures = set(), sum(failed for _, failed in self._recent)
        if failures < _FAILING_SHARE * len(self._recent):
            return
        having, failing = Counter[Trait](), Counter[Trait]()
        for case, failed in self._recent:
            having.update(traits := self._traits(case))
            failing.update(traits if failed else ())
        for trait, count in having.items():
            # Avoiding it must help: where all cases fail, no trait is to blame.
            helps = 2 * (failures - failing[trait]) < len(self._recent) - count
            if helps and count >= _LEAST_CASES and failing[trait] >= _NEARLY_ALWAYS * count:
                self._doomed.add(trait)

    def _traits(self, case: Case) -> set[Trait]:
        domain = self._domain
        found: set[Trait] = {(kind, n) for kind, ns in aspects(case, domain).items() for n in ns}
        found |= {(n, repr(v)) for n, v in case.scalars.items() if domain.inputs[n].labels}
        found.add(("dtype", case.dtype))
        for name in domain.free_dims:
            size = case.dims[name]
            found |= {(name, "no multiple of", modulus) for modulus in _MODULI if size % modulus}
            found |= {(name, "at least 2 **", power) for power in range(1, size.bit_length())}
            found.add((name, "a power of two", size.bit_count() == 1))
        return found
