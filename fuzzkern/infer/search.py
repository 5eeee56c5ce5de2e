"""`fk.compare`: judges the example, fuzzes round it, and tells findings from guessed contracts."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import time

from fuzzkern.infer import peer
from fuzzkern.infer.comparison import Comparison, Outside
from fuzzkern.infer.contract import Contract, is_refusal
from fuzzkern.infer.declaration import Declaration
from fuzzkern.infer.draws import Draws
from fuzzkern.infer.outside import OutsideFailures
from fuzzkern.infer.pair import Pair
from fuzzkern.infer.survey import Survey
from fuzzkern.infer.targets import observed_domain
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, OutOfTime, verdict_of
from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.runtime.reach import reach
from fuzzkern.triage.triager import Suspect, Triager
from fuzzkern.workers.settings import Settings

_FEWEST_CASES = 3
"""These run however slow the kernel is, and however short the time."""
_MOST_ATTEMPTS = 4
"""For each case that was asked for, since one that is stopped for its cost does not count."""


class _Redeclared(Exception):
    """The declaration has changed, so the cases have to be drawn from the new one."""


class Search:
    def __init__(self, pair: Pair, survey: Survey, settings: Settings, strict: bool) -> None:
        self._pair, self._survey, self._settings = pair, survey, settings
        self._host, self._rng = survey.host, random.Random(settings.seed)
        self._example = survey.holding(survey.evidence.calls[0].tensors)
        self.result = Comparison(
            pair.name, settings.seed, self._example, settings.min_severity, strict, notes=pair.notes
        )
        self._outside = OutsideFailures(self.result.outside, lambda: time.monotonic() < self._end)
        self._end, self._attempts = math.inf, 0
        self._calibrated: set[str] = set()
        self._gradients: set[str] = set()
        self._findings: dict[str, Finding] = {}
        self._unexplained = self._unjudged = ""

    def run(self) -> Comparison:
        survey, result = self._survey, self.result
        if "reference" in self._pair.sides:
            survey.meet_reference(self._example)
        case, self._verdict = survey.settle(self._example)
        if "float64 form" in self._verdict.note or self._verdict.blames_reference:
            survey.has_peer = True  # It has just run in its own dtypes.
            case, self._verdict = survey.settle(self._example)
        self._gradients.update(self._verdict.gradients)
        is_lost = self._verdict.device_lost and not self._host.is_isolated
        declaration = self._example if is_lost else survey.inferred()
        if self._verdict.outcome == "invalid" and not is_lost:
            survey.settle(declaration)  # A smaller case has to show the kernel's conventions.
        self._declare(survey.with_terms(declaration))
        for violation in symptoms.leading(self._verdict):
            self._example_failed(case, violation)
        self._end = time.monotonic() + (self._settings.seconds or math.inf)
        with contextlib.suppress(OutOfTime):
            while not self._is_over:
                with contextlib.suppress(_Redeclared):
                    self._search()
        self._conclude()
        return result

    def _declare(self, declaration: Declaration) -> None:
        target, self.result.declaration = self._host.declare(declaration), declaration
        self._contract = Contract(declaration, observed_domain(target, declaration), target.domain)
        self._triager = Triager(
            *(target.name, "", self._contract.inside, target.waive, {}, self._host),
            save=lambda finding: self._findings.update({finding.id: finding}),
            taken=self._findings.__contains__,
        )
        for finding in list(self._findings.values()):
            if finding.status == "open" and finding.id not in self.result.by_example:
                if finding.case.dims.keys() == declaration.dims.keys():
                    self._triager.adopt(finding)

    @property
    def _has_failed(self) -> bool:
        """After a minor finding the search goes on, since it may hide a worse one."""
        self.result.findings = [f for f in self._findings.values() if f.status == "open"]
        return any(finding.reaches(Severity.MAJOR) for finding in self.result.failing)

    @property
    def _is_over(self) -> bool:
        if self._has_failed:
            return True
        cases = self._settings.cases or math.inf
        is_late = time.monotonic() > self._end and self._attempts >= _FEWEST_CASES
        is_stuck = self._attempts >= _MOST_ATTEMPTS * cases
        return is_late or is_stuck or self.result.counts["cases"] >= cases

    def _search(self) -> None:
        on_gpu = self._pair.device != "cpu"
        draws = Draws(self._contract, reach(self._pair.functions[0]), self._rng, on_gpu)
        for case in itertools.takewhile(lambda _: not self._is_over, draws):
            case = case if self._host.is_isolated else case.brought_near()
            self._allow(self._settings.grace + self._settings.limits.timeout)
            (answer,), self._attempts = self._host.run([draws.request(case)]), self._attempts + 1
            if draws.learn(case, answer):
                self._judge(case, answer.verdict)
                draws.failing_kinds = self._outside.kinds

    def _allow(self, seconds: float) -> None:
        """Sets the time for what comes next. A run of so many cases has to repeat, so has none."""
        deadline = time.monotonic() + seconds if self._settings.seconds else math.inf
        self._host.deadline = lambda: deadline

    def _judge(self, case: Case, verdict: Verdict) -> None:
        contract = self._contract
        is_inside = not any(contract.departures(case))
        is_refused = any(map(is_refusal, verdict.violations))
        outcome = "rejected" if is_refused else verdict.outcome
        self.result.counts.update(
            ["cases", outcome, *["inside"] * (is_inside and outcome == "judged")]
        )
        self._gradients.update(verdict.gradients)
        if is_inside and verdict.outcome != "judged":
            self._unjudged = verdict.note
            if verdict.outcome == "invalid":
                self._calibrate(None)
        for violation in symptoms.leading(verdict):
            try:
                if not self._has_failed:
                    self._examine(case, violation, verdict, is_inside)
            except OutOfTime:
                failure = f"{violation.message}, at {dict(case.dims)}"
                if is_inside and not is_refused:
                    self._unexplained = failure
                else:
                    self.result.gaps.append(f"no time was left to examine this failure: {failure}")
                raise

    def _examine(self, case: Case, violation: Violation, verdict: Verdict, inside: bool) -> None:
        if inside and not is_refusal(violation):
            return self._inside(case, violation, verdict)
        is_known = self._outside.is_known(self._contract, case, violation)
        if is_known or self._triager.likely_cause(Suspect(case, violation, 0))[1]:
            return
        if inside:
            self._calibrate(violation)
        if ordinary := self._outside.examine(self._contract, self._host, case, violation):
            self._inside(*ordinary, Verdict("judged"))

    def _inside(self, case: Case, violation: Violation, verdict: Verdict) -> None:
        suspect = Suspect(case, violation, self.result.counts["cases"], digest=verdict.digest)
        if not self._triager.likely_cause(suspect)[1]:
            self._allow(self._settings.shrink_seconds)
            if self._survey.loosen(self._contract.declaration, case, violation):
                self._declare(self._survey.with_terms(self._contract.declaration))
                raise _Redeclared
            self._calibrate(violation)
        unconfirmed = self._triager.unconfirmed
        self._triage(suspect)
        if self._triager.unconfirmed > unconfirmed:
            self._unexplained = f"{violation.message}, at {dict(case.dims)}"

    def _triage(self, suspect: Suspect) -> None:
        self._allow(self._settings.shrink_seconds)
        if finding := self._triager.take(suspect):
            self._allow(self._settings.grace)
            with contextlib.suppress(OutOfTime):
                self._triager.minimise(finding)

    def _calibrate(self, violation: Violation | None) -> None:
        """Makes sure, once for each symptom, that the inferred values are not what is wrong."""
        family = symptoms.family(violation) if violation else ""
        example = self._verdict
        if (
            family in self._calibrated
            or not example.is_conclusive
            or symptoms.of_family(example, family)
        ):
            return
        self._calibrated.add(family)
        self._allow(self._settings.shrink_seconds)
        if not (held := self._survey.hold_what_matters(violation)):
            self._host.declare(self._contract.declaration)
            return
        needs = f"other values of {', '.join(held)} than the example's, which it then kept"
        if violation:
            self.result.outside.append(Outside(violation, (needs,), self._contract.ordinary))
        else:
            self.result.notes.append(f"the reference refuses {needs}")
        self._declare(self._survey.inferred())
        raise _Redeclared

    def _example_failed(self, example: Case, violation: Violation) -> None:
        """Shrinks the failure if values like the example's show it too."""
        if self._has_failed:
            return
        declaration, family = self._contract.declaration, symptoms.family(violation)
        case, earlier = self._contract.ordinary.with_dims(declaration.sizes[0]), {*self._findings}
        with contextlib.suppress(OutOfTime):
            if again := symptoms.of_family(verdict_of(self._host, ExecRequest(case)), family):
                self._triage(Suspect(case, again, 0))
            if self._findings.keys() == earlier:
                self._declare(self._survey.with_terms(self._example))
                self._triage(Suspect(example, violation, 0))
                self.result.by_example |= self._findings.keys() - earlier
        if self._findings.keys() == earlier:  # It was judged in full, so it stands unconfirmed.
            name, gate, kind = self._pair.name, violation.gate, violation.kind
            finding = Finding(family, name, "", gate, kind, violation, example, example, 0, (1, 1))
            self._findings[family] = finding
            self.result.by_example.add(family)
        if self._contract.declaration is not declaration:
            self._declare(declaration)

    def _conclude(self) -> None:
        result, example, counts = self.result, self._verdict, self.result.counts
        result.findings = [f for f in self._findings.values() if f.status == "open"]
        result.findings.sort(key=lambda finding: finding.rank)
        taken = (
            Outside(term.violation, (f"the strictest terms; fuzzing went on with {term}",))
            for term in self._survey.taken
        )
        result.outside[:0] = taken
        if self._survey.has_peer:
            result.notes.append(
                "the reference, a kernel perhaps, has no float64 form: only errors above"
                f" {peer.TOLERANCE:.0%} of a result's scale are found"
            )
        if not example.is_conclusive:
            result.gaps.append(
                f"the example call was not judged, being {example.outcome}: {example.note}"
            )
        if result.failing:
            return
        grad = self._example.grad
        missed = ", ".join(name for name in grad if name not in self._gradients)
        if self._unexplained:
            result.untested = f"a case failed, and could not be confirmed: {self._unexplained}"
        elif not (example.is_conclusive or counts["inside"]):
            result.untested = f"no case could be judged: {self._unjudged or example.note}"
        elif grad and not self._gradients:
            result.untested = f"the reference gives no gradient of {missed}; detach, or mend it"
        elif missed:
            result.gaps.append(f"the gradient of {missed} was never compared")
        elif not counts["inside"]:
            result.gaps.append(f"only the example was judged inside the contract. {self._unjudged}")
