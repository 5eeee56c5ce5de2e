"""Learns the predicate that says which cases fail, and tests it on cases that it has not seen.

The best predicate for the cases so far is tested on fresh ones. If they refute it, they join the
others and the next best is tested, until one holds or the allowance is spent.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.predicate import Clause, Predicate
from fuzzkern.triage.boundaries import Boundaries
from fuzzkern.triage.candidates import Table
from fuzzkern.triage.challenges import Challenge, challenges
from fuzzkern.triage.facts import without_float_values
from fuzzkern.triage.fitting import best_clauses
from fuzzkern.triage.sampling import Sampler
from fuzzkern.triage.trial import EACH_SIDE, MOSTLY, Sample, Trial, is_limit

_FIRST_DRAWS = 12
_MOST_TURNS = 5 * EACH_SIDE
"""Draws for one test. One that is aimed at a fact of values often lands on the other side."""
_ROUNDS, _ENOUGH = 8, 120
"""Predicates that are tested, and the cases after which the next one is the last."""
_STRONGER = 1.1
"""A second clause is worth testing if it raises the share of cases that fail by this factor."""
_SURPRISES = 3
"""A challenge that disagrees with a rule is made this often. A lone pass does not count."""


class Spent(Exception):
    """The allowance for probes is used up."""


Probe = Callable[[Case], Sample | None]
"""Runs a case. None if it says nothing of this failure. Raises Spent."""


class Learner:
    def __init__(self, domain: Domain, smallest: Sample, sampler: Sampler, probe: Probe) -> None:
        self.samples = [smallest]
        self._domain, self._sampler, self._probe = domain, sampler, probe
        facts = smallest.facts
        self._table = Table(
            domain, facts if sampler.odd_values else without_float_values(facts, domain)
        )
        self._tried = {smallest.case.dumps()}
        self._boundaries = Boundaries(domain, self.samples, self._run)

    def learn(self) -> Predicate | None:
        """An exact predicate; failing that, one that is only sufficient or only necessary."""
        test: Trial | None = None
        tested: dict[Clause, None] = {}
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
                if (is_stuck or is_last) and self._failure_rate(clauses) < MOSTLY:
                    clauses, is_last = tuple(c for c in clauses if not is_limit(c)), True
                if test is None or test.clauses != clauses:
                    test = Trial(clauses)
                tested |= dict.fromkeys(clauses)
                self._test(test, to_the_end=is_stuck or is_last)
                if is_last or not (test.is_refuted(True) or test.is_refuted(False)):
                    break
                if is_stuck and best_clauses(self._table) == clauses:
                    break
            for needed in self._common_to_all([*tested]):
                if test and not self._claim(test):
                    self._test(test := Trial(needed), to_the_end=True)
        return self._claim(test) if test else None

    def _claim(self, test: Trial) -> Predicate | None:
        found = test.result(not self._sampler.odd_values)
        if any(each.fails and found.holds(each.facts) is False for each in self.samples):
            found = replace(found, necessary=False)
        return found if found.sufficient or found.necessary else None

    def _common_to_all(self, clauses: Sequence[Clause]) -> list[tuple[Clause, ...]]:
        """The two strongest clauses that no failure has broken, limits aside: both, then each."""
        failing = [each.facts for each in self.samples if each.fails]
        kept = [(c,) for c in clauses if not is_limit(c) and all(map(c.holds, failing))]
        strongest = sorted(kept, key=self._failure_rate, reverse=True)[:2]
        both = sum(strongest, ())
        if strongest and self._failure_rate(both) > _STRONGER * self._failure_rate(strongest[0]):
            return [both, *strongest]
        return [*strongest]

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

    def _test(self, test: Trial, to_the_end: bool) -> None:
        clauses, donors = test.clauses, self._failing(test.clauses)
        sides = (True, False) if clauses else (True,)
        if not test.is_challenged:
            test.is_challenged = True
            self._challenge(test, donors)
        missed = 0
        for turn in range(_MOST_TURNS):
            refuted = [side for side in sides if test.is_refuted(side)]
            wanted = [side for side in sides if test.needs_more(side)]
            if not wanted or (refuted and not to_the_end):
                return
            if wanted[turn % len(wanted)]:
                sample = self._run(self._sampler.inside(clauses, donors))
            else:
                broken, is_rare = test.least_tested, 2 * missed > len(test.outcomes[False])
                sample = self._run(self._outside(clauses, broken, donors, is_rare, turn))
                missed += bool(sample and broken.holds(sample.facts))
            if sample:
                test.add(sample)

    def _outside(
        self, clauses: tuple[Clause, ...], broken: Clause, donors: list[Case], copy: bool, turn: int
    ) -> Case | None:
        """With `copy`, the inputs that `broken` names come from a case that did break it."""
        models = [each.case for each in self.samples if copy and broken.holds(each.facts) is False]
        if models:
            return self._sampler.outside_like(clauses, broken, donors, models[turn % len(models)])
        return self._sampler.outside(clauses, broken, donors)

    def _challenge(self, test: Trial, donors: list[Case]) -> None:
        """Adds to the test each kind of change that keeps disagreeing with its clauses."""
        sampler, clauses, smallest = self._sampler, test.clauses, self.samples[0].case

        def changed(challenge: Challenge) -> Iterator[Case]:
            for _ in range(_SURPRISES):
                start: Case | None = None
                if challenge.from_inside:
                    start = sampler.inside(clauses, donors)
                elif clauses:
                    start = sampler.outside(clauses, test.least_tested, donors)
                if start and (case := challenge.change(start)) != start:
                    yield case

        def attempt(cases: Iterator[Case], stop_if_agreed: bool) -> None:
            surprises: list[Sample] = []
            for case in islice((c for c in cases if not misfit(c, self._domain)), _SURPRISES):
                if (sample := self._run(case)) and test.disagrees(sample):
                    surprises.append(sample)
                elif stop_if_agreed and not surprises:
                    break
            for sample in surprises:
                if sample.fails or len(surprises) > 1:
                    test.add(sample)

        for challenge in challenges(self._domain, smallest, sampler.odd_values):
            attempt(changed(challenge), stop_if_agreed=True)
        for cases in (self._boundaries.recurrences(clauses), *self._boundaries.crossings(clauses)):
            attempt(cases, stop_if_agreed=False)  # A new size can mend a case by chance.

    def _sharpened(self, again: bool = True) -> tuple[Clause, ...]:
        """The best clauses, once their limits and moduli have been tried at the deciding sizes."""
        clauses, count = best_clauses(self._table), len(self.samples)
        self._boundaries.sharpen(clauses)
        if len(self.samples) == count:
            return clauses
        return self._sharpened(again=False) if again else best_clauses(self._table)
