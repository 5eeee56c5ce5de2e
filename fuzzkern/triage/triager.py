"""Triage for one target: takes suspects in order, and keeps one finding for each bug."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.call_log import CallsBefore
from fuzzkern.model.case import Case, EarlierCall
from fuzzkern.model.executor import Effort, Executor
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import HISTORY, WRONG_RESULT
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage import deduplication, history
from fuzzkern.triage.analysis import STEADY, FailureAnalysis
from fuzzkern.triage.minimisation import minimised

_SLOW_PROOF = 3e6
"""Estimated microseconds. Confirming takes far longer, so a smaller case is sought first."""
_STEADIER = 5
"""Replays that confirm a history, if the failure has also been seen without it."""
_MOST_UNEXPLAINED = 10
_CASES_FOR_A_HISTORY = 10_000
"""Replaying a history costs about as much as the search that made it, so failed ones are few."""


@dataclass(frozen=True)
class Suspect:
    """A case that failed in the search, and is yet to be confirmed."""

    case: Case
    violation: Violation
    number: int
    """Its position among the target's search cases."""
    novel: bool = False
    """It reached code that no earlier case had."""
    gpu: str | None = None
    """The model that it failed on."""
    proof_cost: float = 0.0
    before: CallsBefore | None = None
    """The calls that its worker had made."""
    digest: str = ""
    outputs: str = ""
    """These two are as in its `Verdict`."""

    @property
    def is_from_spoiled_worker(self) -> bool:
        return self.before is not None and self.before.log.is_spoiled


@dataclass
class Triager:
    """Confirms suspects, and has each new finding minimised and saved."""

    target: str
    source: str
    domain: Domain
    waive: Mapping[str, str]
    environment: dict[str, str]
    executor: Executor
    save: Callable[[Finding], None]
    taken: Callable[[str], bool]
    """Whether an id is in use."""

    def __post_init__(self) -> None:
        self.findings: dict[str, Finding] = {}
        """Those that still fail, and so absorb their duplicates."""
        self.unconfirmed = 0
        """Suspects that failed neither alone nor after their history, for no known reason."""
        self.unexplained: list[tuple[Suspect, str]] = []
        """The first few of those, each with what came of its replays."""
        self.cleared = 0
        """Suspects whose results the full judgement accepted."""
        self.skipped: Callable[[Suspect], None] = lambda suspect: None
        """Is given each suspect that is like no known bug, and for which the allowance ran out."""
        self._fruitless: Counter[tuple] = Counter()

    def likely_cause(self, suspect: Suspect) -> tuple[Finding | None, bool]:
        """Returns the finding that the suspect probably duplicates, and whether that is certain."""
        likely, certain = deduplication.likely_duplicate(
            self.findings.values(), self.domain, suspect.case, suspect.violation
        )
        if certain:
            return likely, True
        if suspect.is_from_spoiled_worker and (by_history := self._of_family(HISTORY)):
            return by_history, True
        return likely, False

    def take(self, suspect: Suspect, hurried: bool = False) -> Finding | None:
        """Counts a hit, or returns a new finding, stored but not yet minimised."""
        case, violation = suspect.case, suspect.violation
        wrong_result = symptoms.family(violation) == WRONG_RESULT
        likely, certain = self.likely_cause(suspect)
        key = (symptoms.family(violation), violation.kind, violation.backward, likely is None)
        worthwhile = suspect.novel or self._can_afford(key, suspect.number, likely)
        if likely and (certain or hurried or not worthwhile):
            self._hit(likely)
            return None
        if not worthwhile:
            self.skipped(suspect)
            return None
        self._fruitless[key] += 1
        analysis = self._analysis(case, violation)
        if wrong_result and suspect.proof_cost > _SLOW_PROOF:
            analysis.try_smaller_shapes()
        if wrong_result and self._of_family(WRONG_RESULT):
            analysis.shrinker().ablate()
            if known := deduplication.evident_duplicate(self.findings.values(), analysis):
                self._hit(known)
                return None
        if analysis.case != case and (reproduced := analysis.reproduce())[0]:
            if not analysis.passed_alone:
                return self._new_finding(analysis, suspect, reproduced)
        return self._confirm(suspect)

    def adopt(self, finding: Finding) -> None:
        """Takes on a finding of an earlier run that still fails."""
        self._record(finding)

    def minimise(self, finding: Finding) -> Finding:
        """Returns it minimised, or the finding that it has been merged into.

        Raises OutOfTime, having stored how far it got.
        """
        analysis = self._analysis(finding.case, finding.violation, finding.id)
        finding = minimised(finding, analysis, self._record)
        if finding.waiver(self.waive):
            finding = replace(finding, status="waived")
        if known := deduplication.proven_duplicate(self.findings.values(), finding):
            self.findings.pop(finding.id, None)
            self.save(replace(finding, status="duplicate", merged_into=known.id))
            finding = deduplication.merged(known, finding)
        return self._record(finding)

    def _analysis(self, case: Case, violation: Violation, finding_id: str = "") -> FailureAnalysis:
        others = (known for known in self.findings.values() if known.id != finding_id)
        distinct = deduplication.distinct_findings(others, self.domain, case, violation)
        return FailureAnalysis(self.domain, self.executor, case, violation, distinct)

    def _can_afford(self, key: tuple, number: int, likely: Finding | None) -> bool:
        """Whether to examine another suspect. A shallow bug yields more than triage can take.

        The allowance grows with the search, counted in cases, so that a seed repeats.
        """
        if likely is None and self._fruitless[key] < 3:
            return True
        return self.executor.count < (200 + 30 * math.sqrt(number)) * (1 if likely else 4)

    def _confirm(self, suspect: Suspect) -> Finding | None:
        """Replays the suspect alone, and if it passes, after other calls."""
        # An earlier suspect from its worker was unexplained, so one replay is enough for this one.
        if suspect.is_from_spoiled_worker:
            if history.passes_alone(self.executor, suspect.case, Effort.CONFIRM):
                self._leave_unexplained(suspect, Verdict("judged"), 1)
                return None
        analysis = self._analysis(suspect.case, suspect.violation)
        is_repeatable = not {"ORD-02", "ORD-02:repeat"} & self.waive.keys()
        reproduced = analysis.reproduce(suspect.digest if is_repeatable else "")
        if analysis.is_cleared:
            self.cleared += 1
            return None
        passed_alone, tried = analysis.passed_alone, {analysis.family}
        # A fresh worker may show the same bug for what it is: a stale cache, or a race.
        while not reproduced[0] and (other := self._new_symptom(analysis, tried)):
            analysis = self._analysis(suspect.case, other)
            tried.add(analysis.family)
            reproduced = analysis.reproduce()
        if passed_alone and (found := self._with_history(suspect, reproduced)):
            self._spoil(suspect)
            if known := self._of_family(HISTORY):
                self._hit(known)
                return None
            return self._new_finding(found, suspect, (STEADY, STEADY))
        if reproduced[0]:
            return self._new_finding(analysis, suspect, reproduced)
        shown = [*map(symptoms.family, analysis.verdict.violations), HISTORY]
        if known := next(filter(None, map(self._of_family, shown)), None):
            self._hit(known)
        else:
            self._leave_unexplained(suspect, analysis.verdict, reproduced[1])
        if passed_alone:
            self._spoil(suspect)
        return None

    def _new_symptom(self, analysis: FailureAnalysis, tried: set[str]) -> Violation | None:
        seen = tried | {known.family for known in self.findings.values()}
        violations = symptoms.leading(analysis.verdict)
        return next((v for v in violations if symptoms.family(v) not in seen), None)

    def _with_history(
        self, suspect: Suspect, reproduced: tuple[int, int]
    ) -> FailureAnalysis | None:
        """The suspect with a history after which it always fails, if there is one."""
        case, (failed, runs) = suspect.case, reproduced
        if failed:  # Then the replays before the failing one are the history, or it is chance.
            replays = EarlierCall(case, runs * history.CALLS_IN_A_REPLAY)
            candidates: Iterable[history.History] = [(replays,)]
        elif self._is_worth_a_history(suspect):
            candidates = history.candidate_histories(case, suspect.before)
        else:
            return None
        for calls in candidates:
            trial = replace(case, history=calls)
            if found := history.needs_history(
                self.executor, trial, _STEADIER if failed else STEADY
            ):
                return self._analysis(trial, found)
        return None

    def _is_worth_a_history(self, suspect: Suspect) -> bool:
        """Not for a leak, which workers are replaced for, nor once a history bug is known."""
        if suspect.violation.kind == "memory" or self._of_family(HISTORY):
            return False
        return self.unconfirmed < STEADY + suspect.number / _CASES_FOR_A_HISTORY

    def _leave_unexplained(self, suspect: Suspect, verdict: Verdict, replays: int) -> None:
        why = f"it passed in a fresh worker, {replays} times of {replays}"
        if verdict.outcome != "judged":
            why = f"in a fresh worker it was {verdict.outcome}: {verdict.note}"
        elif suspect.before and suspect.before.has_cut_calls:
            # From the first such suspect on, no call is cut short, so a real bug still recurs.
            if self.unconfirmed:
                return
            why += "; fuzzkern had stopped an earlier call half way, which may be the cause"
        self.unconfirmed += 1
        if len(self.unexplained) < _MOST_UNEXPLAINED:
            self.unexplained.append((suspect, why))

    def _spoil(self, suspect: Suspect) -> None:
        if suspect.before:
            suspect.before.log.spoil()

    def _of_family(self, family: str) -> Finding | None:
        return next((known for known in self.findings.values() if known.family == family), None)

    def _new_finding(
        self, analysis: FailureAnalysis, suspect: Suspect, reproduced: tuple[int, int]
    ) -> Finding:
        finding = Finding(
            id=self._new_id(analysis),
            target=self.target,
            source=self.source,
            gate=analysis.violation.gate,
            kind=analysis.violation.kind,
            violation=analysis.violation,
            case=analysis.case,
            original=suspect.case,
            found_at_case=suspect.number,
            reproduced=reproduced,
            cause=analysis.outline(),
            environment=self.environment,
        )
        return self._record(finding)

    def _hit(self, known: Finding) -> None:
        self._record(replace(known, hits=known.hits + 1))

    def _record(self, finding: Finding) -> Finding:
        self.save(finding)  # It raises if the machine turns out to be at fault.
        self.findings[finding.id] = finding
        return finding

    def _new_id(self, analysis: FailureAnalysis) -> str:
        text = f"{self.target} {analysis.family} {analysis.case.dumps()}"
        while self.taken(name := hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]):
            text += "+"
        return name
