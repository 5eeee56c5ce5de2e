"""Runs the cases on either side of a clause, to find where it really starts to hold."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.predicate import Clause, Predicate
from fuzzkern.triage.challenges import rescaled
from fuzzkern.triage.trial import Sample, is_limit

_BISECTIONS = 10
_CLOSE = 1.01
"""A limit on a tensor's values is sought until a failing and a passing case are this near."""
_MAGNITUDE = re.compile(r"(?:max|min)\((?:abs\(|-)?([\w.]+)\)")


class Boundaries:
    def __init__(
        self, domain: Domain, samples: Sequence[Sample], run: Callable[[Case | None], Sample | None]
    ) -> None:
        """`run` adds to `samples`, of which the first is the smallest failing case."""
        self._domain, self._samples, self._run = domain, samples, run

    def sharpen(self, clauses: Sequence[Clause]) -> None:
        """Tries each limit and modulus at the sizes that decide it."""
        for clause in clauses:
            name, smallest = clause.terms[0][0], self._samples[0].case
            others = Predicate(tuple(each for each in clauses if each is not clause))
            if name in smallest.dims or type(smallest.scalars.get(name)) is int:
                if is_limit(clause):
                    self._bisect(name, clause, others)
                elif clause.modulus:
                    size, half = self._samples[0].facts[name], max(clause.modulus // 2, 1)
                    for multiple in range(size // half + 1, size // half + 5):
                        self._run(self._resized(smallest, name, multiple * half))
            elif is_limit(clause) and (tensor := _MAGNITUDE.match(name)):
                self._bisect_values(tensor[1], clause, others)

    def crossings(self, clauses: Sequence[Clause]) -> Iterator[Iterator[Case]]:
        """For each dim in a relation: failing cases that a change of it alone takes outside.

        If they still fail, the relation held by coincidence.
        """
        for clause in clauses:
            dims = sorted(clause.names & {*self._domain.free_dims})
            yield from (self._crossed(clauses, clause, d) for d in dims if len(clause.names) > 1)

    def recurrences(self, clauses: Sequence[Clause]) -> Iterator[Case]:
        """For each dim with an upper limit: the smallest case at about twice its size.

        A fault at the edge of one tile or split tends to come again at the next.
        """
        smallest = self._samples[0].case
        for clause in clauses:
            name = clause.terms[0][0]
            if name in smallest.dims and clause.test in ("<=", "=") and not clause.modulus:
                size = smallest.dims[name]
                yield from (smallest.with_dims({name: n}) for n in (2 * size - 1, 2 * size))

    def _crossed(self, clauses: Sequence[Clause], clause: Clause, name: str) -> Iterator[Case]:
        dim = self._domain.dims[name]
        failing = [s for s in self._samples if s.fails and all(c.holds(s.facts) for c in clauses)]
        for sample in reversed(failing):
            size = sample.facts[name]
            for other in map(dim.nearest, (size + 1, size - 1, 2 * size, size // 2, 8 * size)):
                facts, case = {**sample.facts, name: other}, sample.case.with_dims({name: other})
                if [each for each in clauses if not each.holds(facts)] == [clause]:
                    yield case
                    break

    def _bisect(self, name: str, clause: Clause, others: Predicate) -> None:
        def distance(sample: Sample) -> float:
            return abs(sample.facts[name] - clause.value - 0.5)

        relevant = [
            s for s in self._samples if others.holds(s.facts) and type(s.facts[name]) is int
        ]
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
            alike = (s for s in self._samples if s.fails == fails == clause.holds(s.facts))
            usable = [s for s in alike if s.facts[name] > 0 and others.holds(s.facts)]
            edge = math.log(limit)
            return min(usable, key=lambda s: abs(math.log(s.facts[name]) - edge), default=None)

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
