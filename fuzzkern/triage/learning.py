"""Learns the predicate that says which cases fail, and tests it on cases that it has not seen.

The best predicate for the cases so far is tested on fresh ones. If they refute it, they join the
others and the next best is tested, until one holds or the allowance is spent.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.predicate import Clause, Facts, Predicate
from fuzzkern.triage.candidates import Table
from fuzzkern.triage.facts import without_float_values
from fuzzkern.triage.fitting import best_clauses
from fuzzkern.triage.sampling import Sampler

_EACH_SIDE = 20
"""Fresh cases on which a predicate holds, and as many on which it does not."""
_FEWEST = 10
"""With fewer than this on one side, nothing is claimed about that side."""
_SLIPS = 0.05
"""The share of a side that may disagree: a dropped element can be too small to see."""
_NEAR_MISSES = 5
"""Each clause has to decide this many fresh cases by itself."""
_TELLING = 8
"""Passes outside prove something only if so many of them would have failed at the rate inside."""
_ONE_WAY_CLAUSES = 2
"""A longer predicate that is not even exact has probably been fitted to chance."""
_MOSTLY = 0.8
"""Where fewer of the cases inside fail, a limit only marks where failures become rare."""
_FIRST_DRAWS = 12
_ROUNDS, _ENOUGH = 8, 120
"""Predicates that are tested, and the cases after which the next one is the last."""
_BISECTIONS = 10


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


class Spent(Exception):
    """The allowance for probes is used up."""


Probe = Callable[[Case], Sample | None]
"""Runs a case. None if it says nothing of this failure. Raises Spent."""


@dataclass
class _Test:
    clauses: tuple[Clause, ...]
    outcomes: dict[bool, list[bool]] = field(default_factory=lambda: {True: [], False: []})
    """Whether each fresh case failed, by whether the clauses hold on it."""
    near_misses: Counter[Clause] = field(default_factory=Counter)
    """For each clause, the fresh cases that broke no other and passed."""

    def add(self, sample: Sample) -> None:
        answers = {clause: clause.holds(sample.facts) for clause in self.clauses}
        broken = [clause for clause, holds in answers.items() if holds is False]
        if broken or None not in answers.values():
            self.outcomes[not broken].append(sample.fails)
        if len(broken) == 1 and not sample.fails:
            self.near_misses.update(broken)

    @property
    def least_tested(self) -> Clause:
        return min(self.clauses, key=self.near_misses.__getitem__)

    def needs_more(self, holds: bool) -> bool:
        if self.is_refuted(holds):  # Only its rate is still wanted.
            return len(self.outcomes[holds]) < _FEWEST
        is_thin = not holds and self.near_misses[self.least_tested] < _NEAR_MISSES
        return is_thin or len(self.outcomes[holds]) < _EACH_SIDE

    def errors(self, holds: bool) -> int:
        return self.outcomes[holds].count(not holds)

    def is_refuted(self, holds: bool) -> bool:
        return self.errors(holds) > _SLIPS * max(len(self.outcomes[holds]), _EACH_SIDE)

    def is_shown(self, holds: bool) -> bool:
        runs = len(self.outcomes[holds])
        return runs >= _FEWEST and self.errors(holds) <= _SLIPS * runs

    def result(self, ordinary_values: bool) -> Predicate:
        inside, outside = ((sum(each), len(each)) for each in self.outcomes.values())
        sufficient = self.is_shown(True)
        necessary = sufficient
        if self.clauses:
            is_thorough = self.near_misses[self.least_tested] >= _NEAR_MISSES
            expected = inside[0] / max(inside[1], 1) * outside[1]
            necessary = is_thorough and self.is_shown(False) and expected >= _TELLING
        if sufficient != necessary and (
            len(self.clauses) > _ONE_WAY_CLAUSES or self.errors(sufficient)
        ):
            sufficient = necessary = False
        return Predicate(self.clauses, inside, outside, sufficient, necessary, ordinary_values)


class Learner:
    def __init__(self, domain: Domain, smallest: Sample, sampler: Sampler, probe: Probe) -> None:
        self.samples = [smallest]
        self._domain, self._sampler, self._probe = domain, sampler, probe
        facts = smallest.facts
        self._table = Table(
            domain, facts if sampler.odd_values else without_float_values(facts, domain)
        )
        self._tried = {smallest.case.dumps()}

    def learn(self) -> Predicate | None:
        """An exact predicate; failing that, one that is only sufficient or only necessary."""
        test: _Test | None = None
        with contextlib.suppress(Spent):
            for case in self._sampler.neighbours():
                self._run(case)
            for _ in range(_FIRST_DRAWS):
                self._run(self._sampler.inside((), self._failing()))
            for number in range(1, _ROUNDS + 1):
                clauses = self._sharpened()
                # One that is still the best after its own refutation may hold in one direction.
                is_stuck = test is not None and test.clauses == clauses
                is_last = number == _ROUNDS or len(self.samples) > _ENOUGH
                if (is_stuck or is_last) and self._failure_rate(clauses) < _MOSTLY:
                    clauses, is_last = tuple(c for c in clauses if c.test not in (">", "<=")), True
                if test is None or test.clauses != clauses:
                    test = _Test(clauses)
                self._test(test, to_the_end=is_stuck or is_last)
                if is_last or not (test.is_refuted(True) or test.is_refuted(False)):
                    break
                if is_stuck and best_clauses(self._table) == clauses:
                    break
            if test and not self._claim(test) and (needed := self._common_to_all(test.clauses)):
                self._test(test := _Test(needed), to_the_end=True)
        return self._claim(test) if test else None

    def _claim(self, test: _Test) -> Predicate | None:
        found = test.result(not self._sampler.odd_values)
        return found if found.sufficient or found.necessary else None

    def _common_to_all(self, clauses: tuple[Clause, ...]) -> tuple[Clause, ...]:
        """The strongest of the clauses that no failure has broken, limits aside; or none."""
        failing = [each.facts for each in self.samples if each.fails]
        kept = [c for c in clauses if c.test not in (">", "<=") and all(map(c.holds, failing))]
        return (max(kept, key=lambda clause: self._failure_rate((clause,))),) if kept else ()

    def _failure_rate(self, clauses: tuple[Clause, ...]) -> float:
        inside = [each.fails for each in self.samples if Predicate(clauses).holds(each.facts)]
        return sum(inside) / len(inside)

    def _failing(self, clauses: tuple[Clause, ...] = ()) -> list[Case]:
        wanted = Predicate(clauses)
        return [each.case for each in self.samples if each.fails and wanted.holds(each.facts)]

    def _run(self, case: Case | None) -> Sample | None:
        if case is None or (key := case.dumps()) in self._tried:
            return None
        self._tried.add(key)
        if sample := self._probe(case):
            self.samples.append(sample)
            self._table.add(sample.facts, sample.fails)
        self._sampler.wasted = 1 - len(self.samples) / len(self._tried)
        return sample

    def _test(self, test: _Test, to_the_end: bool) -> None:
        clauses, donors = test.clauses, self._failing(test.clauses)
        sides = (True, False) if clauses else (True,)
        for turn in range(3 * _EACH_SIDE):
            refuted = [side for side in sides if test.is_refuted(side)]
            wanted = [side for side in sides if test.needs_more(side)]
            if not wanted or (refuted and not to_the_end):
                return
            if wanted[turn % len(wanted)]:
                sample = self._run(self._sampler.inside(clauses, donors))
            else:
                sample = self._run(self._sampler.outside(clauses, test.least_tested, donors))
            if sample:
                test.add(sample)

    def _sharpened(self, again: bool = True) -> tuple[Clause, ...]:
        """The best clauses, once their limits and moduli have been tried at the deciding sizes."""
        clauses, count = best_clauses(self._table), len(self.samples)
        for clause in clauses:
            name, smallest = clause.terms[0][0], self.samples[0].case
            if name in smallest.dims or type(smallest.scalars.get(name)) is int:
                if clause.test in (">", "<="):
                    others = tuple(each for each in clauses if each is not clause)
                    self._bisect(name, clause, Predicate(others))
                elif clause.modulus:
                    size, half = self.samples[0].facts[name], max(clause.modulus // 2, 1)
                    for multiple in range(size // half + 1, size // half + 5):
                        self._run(self._resized(smallest, name, multiple * half))
        if len(self.samples) == count:
            return clauses
        return self._sharpened(again=False) if again else best_clauses(self._table)

    def _bisect(self, name: str, clause: Clause, others: Predicate) -> None:
        def distance(sample: Sample) -> float:
            return abs(sample.facts[name] - clause.value - 0.5)

        relevant = [s for s in self.samples if others.holds(s.facts) and type(s.facts[name]) is int]
        failing = min((s for s in relevant if s.fails and clause.holds(s.facts)), key=distance)
        passing = [s for s in relevant if not s.fails and not clause.holds(s.facts)]
        bad, good = failing.facts[name], min(passing or [failing], key=distance).facts[name]
        for _ in range(_BISECTIONS):
            for size in _likely_limits(min(bad, good), max(bad, good)):
                case = self._resized(failing.case, name, size)
                if others.holds({**failing.facts, name: size}) and (sample := self._run(case)):
                    bad, good = (size, good) if sample.fails else (bad, size)
                    break
            else:
                return

    def _resized(self, case: Case, name: str, size: int) -> Case | None:
        """With another value for a dim or an integer input, if the harness allows that."""
        if name in case.dims:
            return case.with_dims({name: size}) if size in self._domain.dims[name] else None
        return case.with_recipe(name, size) if self._domain.inputs[name].allows(size) else None


def _likely_limits(low: int, high: int) -> list[int]:
    """Sizes strictly between the two: beside a round end first, then round ones, then halfway."""
    beside = [low + 1] * (low % 16 == 0) + [high - 1] * (high % 16 == 0)
    rounded = [(high - 1) >> k << k for k in range(high.bit_length(), 3, -1)]
    middle = (low + high) // 2
    return [size for size in (*beside, *rounded, middle, middle + 1) if low < size < high]
