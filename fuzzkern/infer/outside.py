"""Works out what a failure outside the observed contract needs, and keeps one of each kind."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.infer.comparison import Outside
from fuzzkern.infer.contract import Contract, is_refusal
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, Executor, verdict_of
from fuzzkern.model.gates import GATES
from fuzzkern.model.verdict import Violation
from fuzzkern.triage.analysis import FailureAnalysis

_SHRINKING_RUNS = 30
"""Such a failure fails no test, so it is not worth much of the search's time."""


class OutsideFailures:
    def __init__(self, found: list[Outside], has_time: Callable[[], bool]) -> None:
        self._found, self._has_time = found, has_time
        self._known: list[tuple[str, set[str]]] = []

    @property
    def kinds(self) -> set[str]:
        """The kinds of departure that are each enough for a failure."""
        return {kind for _, kinds in self._known if len(kinds) == 1 for kind in kinds}

    def is_known(self, contract: Contract, case: Case, violation: Violation) -> bool:
        kinds, family = (
            {each.kind for each in contract.departures(case)},
            symptoms.family(violation),
        )
        return any(family == other and needed <= kinds for other, needed in self._known)

    def examine(
        self, contract: Contract, executor: Executor, case: Case, violation: Violation
    ) -> tuple[Case, Violation] | None:
        """Returns the failure if it turns out to be inside the contract, and else records it."""
        analysis = FailureAnalysis(contract.wider, executor, case, violation)
        projected = contract.projected(case)
        if projected and projected != case:
            analysis.attempt(projected, same_symptom=False)
        tried: set[tuple[str, str]] = set()
        while left := [d for d in contract.departures(analysis.case) if d[:2] not in tried]:
            tried.add(left[0][:2])
            if contract.wider.admits(left[0].undone.dims):
                analysis.attempt(left[0].undone, same_symptom=False)
        if not any(contract.departures(analysis.case)) and not is_refusal(analysis.violation):
            return analysis.case, analysis.violation
        if self.is_known(contract, analysis.case, analysis.violation):
            return None
        if is_refusal(analysis.violation):
            for name, size in contract.declaration.sizes[0].items():
                dims = {**analysis.case.dims, name: size}
                if dims != analysis.case.dims and contract.wider.admits(dims):
                    analysis.attempt(analysis.case.with_dims(dims), same_symptom=False)
        elif not GATES[analysis.violation.gate].aborts_call:
            self._shrink(contract, analysis)
        self._record(contract, analysis)
        return None

    def _shrink(self, contract: Contract, analysis: FailureAnalysis) -> None:
        needed, runs = {each.name for each in contract.departures(analysis.case)}, itertools.count()

        def still_fails(case: Case, same_symptom: bool) -> bool:
            names = {each.name for each in contract.departures(case)}
            if names != needed or not self._has_time() or next(runs) >= _SHRINKING_RUNS:
                return False
            return analysis.attempt(case, same_symptom)

        Shrinker(contract.inside, analysis.case, still_fails, by_luck=False).run()

    def _record(self, contract: Contract, analysis: FailureAnalysis) -> None:
        case, violation = analysis.case, analysis.violation
        if not GATES[violation.gate].aborts_call:  # The search's judgement takes short cuts.
            verdict = verdict_of(analysis.executor, ExecRequest(case))
            if not (confirmed := symptoms.of_family(verdict, analysis.family)):
                return
            violation = confirmed
        departures = list(contract.departures(case))
        observed = contract.declaration.sizes[0]
        resized = [f"{n}={size}" for n, size in case.dims.items() if size != observed[n]]
        refused = f"a size that it refuses, {' '.join(resized)}" if resized else "other values"
        needs = tuple(each.words for each in departures) or (refused,)
        self._known.append((analysis.family, {each.kind for each in departures}))
        self._found.append(Outside(violation, needs, case))
