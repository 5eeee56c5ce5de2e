"""Triage for one target: takes suspects in order, and keeps one finding for each bug."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.call_log import CallsBefore
from fuzzkern.model.case import Case, EarlierCall
from fuzzkern.model.executor import Executor, OutOfTime
from fuzzkern.model.finding import Cause, Finding
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage import attribution, history, identity, words
from fuzzkern.triage.analysis import FailureAnalysis

_SLOW_PROOF = 3e6
"""Estimated microseconds. Confirming takes far longer, so a smaller case is sought first."""
_STEADY, _STEADIER = 3, 5
"""Replays that confirm a history. A failure that has been seen without it needs more."""
_MOST_UNEXPLAINED = 10
_CASES_FOR_A_HISTORY = 10_000
"""Replaying a history costs about as much as the search that made it, so failed ones are few."""
_GROSS = (0.3, 1e3)
"""An error as large as the result. Past that the result is about zero, so any error dwarfs it."""


@dataclass(frozen=True)
class Suspect:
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
    target: str
    source: str
    domain: Domain
    waive: Mapping[str, str]
    environment: dict[str, str]
    prober: Executor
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
        """The known bug that the suspect has the makings of, and whether that is certain."""
        case, violation = suspect.case, suspect.violation
        own, likely = tuple(aspects(case, self.domain)), None
        for known in self.findings.values():
            same_family = known.family == symptoms.family(violation)
            if same_family and known.family != symptoms.WRONG_RESULT:
                return known, True
            if identity.accounts_for(known, case, violation):
                return known, True
            if same_family and identity.same_site(known, violation):
                if known.cause.aspects and {*known.cause.aspects} - {*own}:
                    continue  # It may be a plainer way to the same fault.
                return known, True
            if identity.might_account_for(known, own, case, violation):
                likely = known
        if suspect.is_from_spoiled_worker and (by_history := self._of_family(symptoms.HISTORY)):
            return by_history, True
        return likely, False

    def take(self, suspect: Suspect, hurried: bool = False) -> Finding | None:
        """Counts a hit, or returns a new finding, stored but not yet minimised."""
        case, violation = suspect.case, suspect.violation
        wrong_result = symptoms.family(violation) == symptoms.WRONG_RESULT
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
        inquiry = self._inquiry(case, violation)
        if wrong_result and suspect.proof_cost > _SLOW_PROOF:
            inquiry.try_smaller_shapes()
        if wrong_result and self._of_family(symptoms.WRONG_RESULT):
            inquiry.shrinker().ablate()
            if known := self._evident_duplicate(inquiry):
                self._hit(known)
                return None
        if inquiry.case != case and (reproduced := inquiry.reproduce())[0]:
            if not inquiry.passed_alone:
                return self._new_finding(inquiry, suspect, reproduced)
        return self._confirm(suspect)

    def adopt(self, finding: Finding) -> None:
        """Takes on a finding of an earlier run that still fails."""
        self._record(finding)

    def minimise(self, finding: Finding) -> Finding:
        """Raises OutOfTime, having stored how far it got."""
        if finding.case.history:
            return self._minimise_history(finding)
        inquiry = self._inquiry(finding.case, finding.violation, finding)
        try:
            # Runs the case once more, for what the stored violation does not hold.
            if finding.violation.gate != "RUN-02":
                inquiry.attempt(finding.case, same_symptom=False)
            if finding.family == symptoms.WRONG_RESULT:
                inquiry.try_nominal_shape()
            inquiry.shrinker().run()
            return self._settle(self._conclusion(finding, inquiry))
        except OutOfTime:
            self._record(self._outlined(finding, inquiry))
            raise

    def _inquiry(
        self, case: Case, violation: Violation, own: Finding | None = None
    ) -> FailureAnalysis:
        oddities = tuple(aspects(case, self.domain))
        known = [
            other
            for other in self.findings.values()
            if other.id != (own and own.id)
            and not identity.accounts_for(other, case, violation)
            and (
                not other.cause.slight
                or identity.stands_out(violation, oddities, other)
                or identity.is_far_worse(violation, other.violation)
            )
        ]
        inquiry = FailureAnalysis(self.domain, self.prober, case, violation, known)
        if own is not None:
            inquiry.allow_for(own.reproduced)
        return inquiry

    def _can_afford(self, key: tuple, number: int, likely: Finding | None) -> bool:
        """A shallow bug yields suspects faster than they can be examined.

        The allowance grows with the search, counted in cases, so that a seed repeats.
        """
        if likely is None and self._fruitless[key] < 3:
            return True
        return self.prober.count < (200 + 30 * math.sqrt(number)) * (1 if likely else 4)

    def _evident_duplicate(self, inquiry: FailureAnalysis) -> Finding | None:
        """Before shrinking the shape: a known bug that needs no more oddities than this one."""
        cause = inquiry.outline()
        for known in self.findings.values():
            theirs = known.cause
            if theirs.primary != cause.primary or len(cause.aspects) < len(theirs.aspects):
                continue
            if theirs.primary == "plain":
                if identity.might_account_for(known, (), inquiry.case, inquiry.violation):
                    return known
            elif identity.same_bug(known, cause, inquiry.case, inquiry.violation):
                return known
        return None

    def _confirm(self, suspect: Suspect) -> Finding | None:
        """Replays the suspect alone, and if it passes, after other calls."""
        # An earlier suspect from its worker was unexplained, so one replay is enough for this one.
        if suspect.is_from_spoiled_worker:
            if history.passes_alone(self.prober, suspect.case, final=True):
                self._leave_unexplained(suspect, Verdict("judged"), 1)
                return None
        inquiry = self._inquiry(suspect.case, suspect.violation)
        is_repeatable = not {"ORD-02", "ORD-02:repeat"} & self.waive.keys()
        reproduced = inquiry.reproduce(suspect.digest if is_repeatable else "")
        if inquiry.is_cleared:
            self.cleared += 1
            return None
        passed_alone, tried = inquiry.passed_alone, {inquiry.family}
        # A fresh worker may show the same bug for what it is: a stale cache, or a race.
        while not reproduced[0] and (other := self._new_symptom(inquiry, tried)):
            inquiry = self._inquiry(suspect.case, other)
            tried.add(inquiry.family)
            reproduced = inquiry.reproduce()
        if passed_alone and (found := self._with_history(suspect, reproduced)):
            self._spoil(suspect)
            if known := self._of_family(symptoms.HISTORY):
                self._hit(known)
                return None
            return self._new_finding(found, suspect, (_STEADY, _STEADY))
        if reproduced[0]:
            return self._new_finding(inquiry, suspect, reproduced)
        shown = [*map(symptoms.family, inquiry.verdict.violations), symptoms.HISTORY]
        if known := next(filter(None, map(self._of_family, shown)), None):
            self._hit(known)
        else:
            self._leave_unexplained(suspect, inquiry.verdict, reproduced[1])
        if passed_alone:
            self._spoil(suspect)
        return None

    def _new_symptom(self, inquiry: FailureAnalysis, tried: set[str]) -> Violation | None:
        seen = tried | {known.family for known in self.findings.values()}
        violations = symptoms.leading(inquiry.verdict)
        return next((v for v in violations if symptoms.family(v) not in seen), None)

    def _with_history(
        self, suspect: Suspect, reproduced: tuple[int, int]
    ) -> FailureAnalysis | None:
        """The suspect with a history after which it always fails, if there is one."""
        case, (failed, runs) = suspect.case, reproduced
        if failed:  # Then the replays before the failing one are the history, or it is chance.
            own_calls = EarlierCall(case, runs * history.CALLS_IN_A_REPLAY)
            candidates: Iterable[history.History] = [(own_calls,)]
        elif self._is_worth_a_history(suspect):
            candidates = history.candidate_histories(case, suspect.before)
        else:
            return None
        for calls in candidates:
            trial = replace(case, history=calls)
            if found := history.needs_history(self.prober, trial, _STEADIER if failed else _STEADY):
                return self._inquiry(trial, found)
        return None

    def _is_worth_a_history(self, suspect: Suspect) -> bool:
        """Not for a leak, which workers are replaced for, nor once a history bug is known."""
        if suspect.violation.kind == "memory" or self._of_family(symptoms.HISTORY):
            return False
        return self.unconfirmed < _STEADY + suspect.number / _CASES_FOR_A_HISTORY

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

    def _minimise_history(self, finding: Finding) -> Finding:
        shrinker = history.HistoryShrinker(
            self.domain, self.prober, finding.case, finding.violation
        )
        try:
            shrinker.run()
            # Shrinking takes short cuts, so the result is judged in full.
            if found := history.needs_history(self.prober, shrinker.case, 1):
                finding = replace(finding, case=shrinker.case, violation=found)
        except OutOfTime:
            self._record(replace(finding, case=shrinker.case, violation=shrinker.violation))
            raise
        oddities = words.depends_on(finding.case, self.domain, Cause(), {})
        said = (history.in_words(finding.case.history), *oddities)
        return self._settle(replace(finding, depends_on=said, minimised=True))

    def _new_finding(
        self, inquiry: FailureAnalysis, suspect: Suspect, reproduced: tuple[int, int]
    ) -> Finding:
        finding = Finding(
            id=self._new_id(inquiry),
            target=self.target,
            source=self.source,
            gate=inquiry.violation.gate,
            kind=inquiry.violation.kind,
            violation=inquiry.violation,
            case=inquiry.case,
            original=suspect.case,
            found_at_case=suspect.number,
            reproduced=reproduced,
            cause=inquiry.outline(),
            environment=self.environment,
        )
        return self._record(finding)

    def _outlined(self, finding: Finding, inquiry: FailureAnalysis) -> Finding:
        if finding.minimised or inquiry.case == finding.case:
            return finding
        cause = inquiry.outline()
        gate, kind = attribution.provisional(inquiry.violation, cause)
        return replace(
            finding,
            gate=gate,
            kind=kind,
            violation=inquiry.violation,
            case=inquiry.case,
            cause=cause,
        )

    def _conclusion(self, finding: Finding, inquiry: FailureAnalysis) -> Finding:
        cause = inquiry.cause()
        gate, kind = attribution.attribute(inquiry, cause)
        if kind in attribution.LOST_PRECISION:  # However large its error is beside a small result.
            cause = replace(cause, slight=True)
        said = words.depends_on(inquiry.case, self.domain, cause, inquiry.verdict.configs)
        smallest, violation = inquiry.case, inquiry.violation
        if not cause.slight or cause.by_shape:
            inquiry.shrinker().make_readable()
        # Shrinking takes short cuts, and the worker has a history by now: check afresh.
        for case in dict.fromkeys(own.dumps() for own in (inquiry.case, smallest)):
            inquiry.case, inquiry.violation = Case.loads(case), violation
            reproduced = inquiry.reproduce()
            if reproduced[0]:
                finding = replace(
                    finding, case=inquiry.case, violation=inquiry.violation, reproduced=reproduced
                )
                break
        # One wrong element in a corner looks slight if its random values happen to be small.
        if gate == "CMP-03" and _GROSS[0] < finding.violation.drift < _GROSS[1]:
            cause = replace(cause, slight=False)
        return replace(finding, gate=gate, kind=kind, cause=cause, depends_on=said, minimised=True)

    def _settle(self, finding: Finding) -> Finding:
        """Merges a minimised finding into an earlier one if they are one bug."""
        if replace(finding.violation, gate=finding.gate, kind=finding.kind).waiver(self.waive):
            finding = replace(finding, status="waived")
        for known in self.findings.values():
            if known.id == finding.id or (known.status == "waived") != (finding.status == "waived"):
                continue
            if not identity.same_bug(known, finding.cause, finding.case, finding.violation):
                continue
            self.findings.pop(finding.id, None)
            self.save(replace(finding, status="duplicate", merged_into=known.id))
            merged = replace(known, hits=known.hits + finding.hits)
            if not known.minimised or len(finding.cause.aspects) < len(known.cause.aspects):
                kept = ("id", "hits", "status", "found_at_case", "original", "first_seen")
                merged = replace(finding, **{name: getattr(merged, name) for name in kept})
            elif known.cause.rule and finding.cause.primary == "plain":
                # The rule missed a shape that fails, so it is not the whole story.
                if not known.cause.rule.holds(finding.case.dims):
                    merged = replace(merged, cause=replace(known.cause, rule=None))
            return self._record(merged)
        return self._record(finding)

    def _hit(self, known: Finding) -> None:
        self._record(replace(known, hits=known.hits + 1))

    def _record(self, finding: Finding) -> Finding:
        self.save(finding)  # It raises if the machine turns out to be at fault.
        self.findings[finding.id] = finding
        return finding

    def _new_id(self, inquiry: FailureAnalysis) -> str:
        text = f"{self.target} {inquiry.family} {inquiry.case.dumps()}"
        while self.taken(name := hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]):
            text += "+"
        return name
