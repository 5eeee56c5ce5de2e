"""Counts how fresh cases turn out against a predicate, and says what may then be claimed of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fuzzkern.model.case import Case
from fuzzkern.model.predicate import Clause, Facts, Predicate

EACH_SIDE = 20
"""Fresh cases on which a predicate holds, and as many on which it does not."""
_FEWEST = 10
"""With fewer than this on one side, nothing is claimed about that side."""
_SLIPS = {True: 0.05, False: 0.0}
"""The share that may disagree, inside and outside. A dropped element can be too small to see, but
no failure is an accident: where failures are rare, one outside can stand for most of them."""
_NEAR_MISSES = 5
"""Each clause has to decide this many fresh cases by itself."""
_TELLING = 8
"""Passes outside prove something only if so many of them would have failed at the rate inside."""
_ONE_WAY_CLAUSES = 2
"""A longer predicate that is not even exact has probably been fitted to chance."""
MOSTLY = 0.8
"""Where fewer of the cases inside fail, a limit only marks where failures become rare."""


@dataclass(frozen=True)
class Sample:
    """A case that was run, and that either showed the failure or passed."""

    case: Case
    fails: bool
    facts: Facts
    lines: Sequence[Sequence] = ()
    drift: float = 0.0

    def only_python(self) -> Sample:
        """The sample without the lines inside kernels."""
        return replace(self, lines=[line for line in self.lines if line[2].startswith("branch")])


def is_limit(clause: Clause) -> bool:
    return clause.test in (">", "<=")


@dataclass
class Trial:
    """The test of one predicate."""

    clauses: tuple[Clause, ...]
    outcomes: dict[bool, list[bool]] = field(default_factory=lambda: {True: [], False: []})
    """Whether each fresh case failed, by whether the clauses hold on it."""
    near_misses: Counter[Clause] = field(default_factory=Counter)
    """For each clause, the fresh cases that broke no other and passed."""
    is_challenged: bool = False

    def add(self, sample: Sample) -> None:
        answers = {clause: clause.holds(sample.facts) for clause in self.clauses}
        broken = [clause for clause, holds in answers.items() if holds is False]
        if broken or None not in answers.values():
            self.outcomes[not broken].append(sample.fails)
        if len(broken) == 1 and not sample.fails:
            self.near_misses.update(broken)

    def disagrees(self, sample: Sample) -> bool:
        return Predicate(self.clauses).holds(sample.facts) is (not sample.fails)

    @property
    def least_tested(self) -> Clause:
        return min(self.clauses, key=self.near_misses.__getitem__)

    def needs_more(self, holds: bool) -> bool:
        if self.is_refuted(holds):  # Only its rate is still wanted.
            return len(self.outcomes[holds]) < _FEWEST
        is_thin = not holds and self.near_misses[self.least_tested] < _NEAR_MISSES
        return is_thin or len(self.outcomes[holds]) < EACH_SIDE

    def errors(self, holds: bool) -> int:
        return self.outcomes[holds].count(not holds)

    def is_refuted(self, holds: bool) -> bool:
        return self.errors(holds) > _SLIPS[holds] * max(len(self.outcomes[holds]), EACH_SIDE)

    def is_shown(self, holds: bool) -> bool:
        runs = len(self.outcomes[holds])
        return runs >= _FEWEST and self.errors(holds) <= _SLIPS[holds] * runs

    def result(self, ordinary_values: bool) -> Predicate:
        inside, outside = ((sum(each), len(each)) for each in self.outcomes.values())
        sufficient = self.is_shown(True)
        necessary = sufficient
        if self.clauses:
            is_thorough = self.near_misses[self.least_tested] >= _NEAR_MISSES
            expected = inside[0] / max(inside[1], 1) * outside[1]
            necessary = is_thorough and self.is_shown(False) and expected >= _TELLING
        has_limit = any(map(is_limit, self.clauses))
        necessary &= not (has_limit and inside[0] < MOSTLY * inside[1])
        # Unless it is exact, a limit on values may only mark where draws happen to fail.
        necessary &= sufficient or not any(
            type(c.value) is float for c in self.clauses if is_limit(c)
        )
        if sufficient != necessary and (
            len(self.clauses) > _ONE_WAY_CLAUSES or self.errors(sufficient)
        ):
            sufficient = necessary = False
        return Predicate(self.clauses, inside, outside, sufficient, necessary, ordinary_values)
