"""Rates a target's failures, and sets up experiments on them that keep clear of its other bugs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.rating import Reason
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import Violation
from fuzzkern.triage import absorption, deduplication
from fuzzkern.triage.amplification import Amplifier
from fuzzkern.triage.assessment import Failure, checked, estimated
from fuzzkern.triage.guarded_analysis import GuardedAnalysis, ProbeExecutor
from fuzzkern.triage.impact import with_worst
from fuzzkern.triage.recheck import replay


class Rater:
    def __init__(
        self, domain: Domain, probes: ProbeExecutor, findings: Mapping[str, Finding]
    ) -> None:
        """`findings` are the target's failing ones. The caller may change them between calls."""
        self._domain, self._probes, self._findings = domain, probes, findings
        self._latest: Failure | None = None

    def assessed(self, case: Case, violation: Violation) -> Failure:
        """Returns one failure with its checked severity."""
        if not self._latest or (self._latest.case, self._latest.violation) != (case, violation):
            failure = estimated(case, violation, self._domain)
            self._latest = checked(failure, self._domain, self._probes)
        return self._latest

    def analysis(self, failure: Failure, finding_id: str = "") -> GuardedAnalysis:
        """Returns one that will not turn the failure into a finding other than `finding_id`."""
        others, case, violation = self._others(finding_id), failure.case, failure.violation
        distinct = deduplication.distinct_findings(others, self._domain, case, violation)
        shelved = [k for k in others if absorption.is_shelved(k) or k.severity is Severity.MINOR]
        return GuardedAnalysis(self._domain, self._probes, failure, distinct, shelved)

    def tools_for(self, finding: Finding) -> tuple[GuardedAnalysis, Amplifier]:
        """Returns what shrinks the finding, and what amplifies it."""
        start, others = self.assessed(finding.case, finding.violation), self._others(finding.id)

        def is_other_bug(variant: Failure) -> bool:
            return any(absorption.is_claimed(k, variant, start, self._domain) for k in others)

        analysis = self.analysis(start, finding.id)
        amplifier = Amplifier(analysis, start, is_other_bug)
        worst = finding.at_worst()
        if worst.case != finding.case and not misfit(worst.case, self._domain):
            amplifier.consider(worst.case, worst.violation)
        return analysis, amplifier

    def rate(self, finding: Finding, violation: Violation) -> Finding:
        """Returns a stored finding that still fails with `violation`, with today's severity."""
        if finding.amplified and self._is_as_it_was(finding, violation):
            return finding
        analysis, amplifier = self.tools_for(replace(finding, violation=violation, worst=None))
        analysis.allow_for(finding.reproduced)
        amplifier.run()
        covers = finding.covers
        if finding.severity is None:
            covers = tuple(sorted(absorption.covered_by(analysis, finding.cause.primary)))
        measured = replace(finding.violation, harm=violation.harm)
        rated = replace(finding, violation=measured, amplified=True, covers=covers)
        return with_worst(rated, amplifier.worst, self._domain)

    def _is_as_it_was(self, finding: Finding, violation: Violation) -> bool:
        """Whether today's code does the same harm, as far as the two stored cases show."""

        def reason(case: Case, found: Violation | None) -> Reason | None:
            return estimated(case, found, self._domain).reason if found else None

        worst = finding.at_worst()
        if reason(finding.case, violation) is not reason(finding.case, finding.violation):
            return False
        if worst.case == finding.case or GATES[violation.gate].aborts_call:
            return True
        found = None if misfit(worst.case, self._domain) else replay(worst, self._probes)[0]
        return reason(worst.case, found) is reason(worst.case, worst.violation)

    def _others(self, finding_id: str) -> list[Finding]:
        return [known for known in self._findings.values() if known.id != finding_id]
