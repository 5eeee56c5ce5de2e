"""Finds the predicate and the source lines that tell a failure's cases from passing ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.predicate import DTYPE, Facts, Predicate
from fuzzkern.model.verdict import Verdict
from fuzzkern.triage.learning import Learner
from fuzzkern.triage.lines import separating_lines
from fuzzkern.triage.probing import Prober
from fuzzkern.triage.sampling import Sampler
from fuzzkern.triage.trial import Sample

_TRACED = 8
"""Cases of each outcome that are run again to record the launcher's branches."""
_FEWEST_RACES = 5


class Investigation(NamedTuple):
    when: Predicate | None = None
    lines: tuple[str, ...] = ()
    samples: Sequence[Sample] = ()
    has_races: bool = False
    """As in `Cause`."""


def investigate(domain: Domain, case: Case, verdict: Verdict, prober: Prober) -> Investigation:
    """`case` is the smallest that fails, and `verdict` is its verdict."""
    smallest = prober.sample(case)
    if smallest is None or not smallest.fails:
        return Investigation()
    sampler = Sampler(domain, case, verdict.config_count, verdict.output_shapes)
    learner = Learner(domain, smallest, sampler, prober)
    when = learner.learn()
    # Where an exact predicate says that a case fails, a pass only means that the error was small.
    is_exact = when is not None and when.is_exact
    telling = [
        s for s in learner.samples if s.fails or not (is_exact and when and when.holds(s.facts))
    ]
    lines = separating_lines(telling)
    if is_exact:
        lines = (*_launcher_lines(telling, prober), *lines)
    has_races = when is not None and _confines(when, prober.raced)
    return Investigation(when, lines, learner.samples, has_races)


def _confines(when: Predicate, raced: Sequence[Facts]) -> bool:
    """Whether races are common where the predicate holds, and were seen nowhere else."""
    is_telling = when.necessary and any(clause.names != {DTYPE} for clause in when.clauses)
    return is_telling and len(raced) >= _FEWEST_RACES and all(map(when.holds, raced))


def _launcher_lines(samples: Sequence[Sample], prober: Prober) -> tuple[str, ...]:
    """Tracing is slow, so one pair of cases is traced first to see whether any branch differs."""

    def traced(fails: bool, part: slice) -> list[Sample]:
        alike = [sample for sample in samples if sample.fails == fails]
        chosen = [*alike[:1], *alike[:0:-1]][part]  # One beside the smallest, then fresh ones.
        again = (prober.sample(sample.case, branches=True) for sample in chosen)
        return [sample.only_python() for sample in again if sample]

    if all(sample.fails for sample in samples):
        return ()
    first = [*traced(True, slice(1)), *traced(False, slice(1))]
    if not separating_lines(first, fewest=1):
        return ()
    rest = slice(1, _TRACED)
    return separating_lines([*first, *traced(True, rest), *traced(False, rest)])
