"""Learns the predicate that says which cases fail, and tests it on cases that it has not seen.

The best predicate for the cases so far is tested on fresh ones. If they refute it, they join the
others and the next best is tested, until one holds or the allowance is spent.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Sequence

from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.predicate import Clause, Predicate
from fuzzkern.triage.candidates import Table
from fuzzkern.triage.challenges import challenges, rescaled
from fuzzkern.triage.facts import without_float_values
from fuzzkern.triage.fitting import best_clauses
from fuzzkern.triage.sampling import Sampler
from fuzzkern.triage.trial import EACH_SIDE, MOSTLY, Sample, Trial, is_limit

_FIRST_DRAWS = 12
_ROUNDS, _ENOUGH = 8, 120
"""Predicates that are tested, and the cases after which the next one is the last."""
_LAST_TRIES = 2
"""If no predicate holds, so many single clauses are tested for whether the failure needs them."""
_BISECTIONS = 10
_CLOSE = 1.01
"""A limit on a tensor's values is sought until a failing and a passing case are this near."""
_MAGNITUDE = re.compile(r"(?:max|min)\((?:abs\(|-)?([\w.]+)\)")
_SURPRISES = 3
"""A challenge that disagrees with a rule is made this often. It counts if it does so again."""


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
            for _ in range(_LAST_TRIES):
                if test and not self._claim(test) and (needed := self._common_to_all([*tested])):
                    del tested[needed[0]]
                    self._test(test := Trial(needed), to_the_end=True)
        return self._claim(test) if test else None

    def _claim(self, test: Trial) -> Predicate | None:
        found = test.result(not self._sampler.odd_values)
        return found if found.sufficient or found.necessary else None

    def _common_to_all(self, clauses: Sequence[Clause]) -> tuple[Clause, ...]:
        """The strongest of the clauses that no failure has broken, limits aside; or none."""
        failing = [each.facts for each in self.samples if each.fails]
        kept = [c for c in clauses if not is_limit(c) and all(map(c.holds, failing))]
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

    def _test(self, test: Trial, to_the_end: bool) -> None:
        clauses, donors = test.clauses, self._failing(test.clauses)
        sides = (True, False) if clauses else (True,)
        if not test.is_challenged:
            test.is_challenged = True
            self._challenge(test, donors)
        missed = 0
        for turn in range(3 * EACH_SIDE):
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
        """Adds to the test each change that keeps disagreeing with its clauses."""
        sampler, clauses = self._sampler, test.clauses
        for change, from_inside in challenges(
            self._domain, self.samples[0].case, sampler.odd_values
        ):
            surprises: list[Sample] = []
            for _ in range(_SURPRISES if from_inside or clauses else 0):
                if from_inside:
                    start: Case | None = sampler.inside(clauses, donors)
                else:
                    start = sampler.outside(clauses, test.least_tested, donors)
                if not start or (case := change(start)) == start or misfit(case, self._domain):
                    continue
                if (sample := self._run(case)) and test.disagrees(sample):
                    surprises.append(sample)
                elif not surprises:
                    break
            for sample in surprises if len(surprises) > 1 else ():
                test.add(sample)

    def _sharpened(self, again: bool = True) -> tuple[Clause, ...]:
        """The best clauses, once their limits and moduli have been tried at the deciding sizes."""
        clauses, count = best_clauses(self._table), len(self.samples)
        for clause in clauses:
            name, smallest = clause.terms[0][0], self.samples[0].case
            if name in smallest.dims or type(smallest.scalars.get(name)) is int:
                if is_limit(clause):
                    others = tuple(each for each in clauses if each is not clause)
                    self._bisect(name, clause, Predicate(others))
                elif clause.modulus:
                    size, half = self.samples[0].facts[name], max(clause.modulus // 2, 1)
                    for multiple in range(size // half + 1, size // half + 5):
                        self._run(self._resized(smallest, name, multiple * half))
            elif is_limit(clause) and (tensor := _MAGNITUDE.match(name)):
                others = tuple(each for each in clauses if each is not clause)
                self._bisect_values(tensor[1], clause, Predicate(others))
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

    def _bisect_values(self, tensor: str, clause: Clause, others: Predicate) -> None:
        """Scales the tensor of the failing case that is nearest to the limit."""
        ((name,),), limit = clause.terms, clause.value
        assert isinstance(limit, int | float)

        def nearest(fails: bool) -> Sample | None:
            alike = (s for s in self.samples if s.fails == fails == clause.holds(s.facts))
            usable = [s for s in alike if s.facts[name] > 0 and others.holds(s.facts)]
            return min(usable, key=lambda s: abs(math.log(s.facts[name] / limit)), default=None)

        if limit <= 0 or not (failing := nearest(True)) or not (passing := nearest(False)):
            return
        bad, good = failing.facts[name], passing.facts[name]
        for _ in range(_BISECTIONS):
            middle = math.sqrt(bad) * math.sqrt(good)
            case = rescaled([tensor], middle / failing.facts[name], failing.case)
            if max(bad / good, good / bad) < _CLOSE or not (sample := self._run(case)):
                return
            bad, good = (middle, good) if sample.fails else (bad, middle)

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
