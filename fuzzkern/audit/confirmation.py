"""Turns an audit's suspects into stored findings, without the time that shrinking takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuzzkern.audit.examiner import Examiner
from fuzzkern.audit.files import Files
from fuzzkern.cases.aspects import aspects
from fuzzkern.engine.sites import Site
from fuzzkern.store.database import Database
from fuzzkern.triage import attribution, symptoms
from fuzzkern.triage.desk import Desk, Suspect
from fuzzkern.triage.finding import Finding
from fuzzkern.triage.inquiry import Inquiry, replay
from fuzzkern.triage.life import FAILING

_SLIGHT = 0.03
_ROUNDING = 0.003
"""Of the largest element: more than tf32 explains."""
_MOSTLY = 5
"""Where tf32 is known to cover an error, a smaller one of another cause may lie beneath."""


class Confirmer:
    """On a GPU one worker, which has not searched, confirms all of a pair's findings. Only a
    candidate that keeps something from call to call gets a new one for each."""

    def __init__(
        self,
        examiner: Examiner,
        files: Files,
        environment: dict[str, str],
        database: Database,
        passes: Callable[[], bool],
    ) -> None:
        """`passes`: whether the ordinary case does."""
        self._examiner, self._database, self._passes = examiner, database, passes
        self._environment, self._name = environment, files.name
        self.source = str(files.source)
        self._unchecked = [Site(examiner.replayer.target.zygote)]
        self.imprecise: Finding | None = None
        """A finding that tf32 operands would cover. Later suspects are judged as if allowed."""
        self.desk = Desk(
            files.name,
            self.source,
            examiner.domain,
            {},
            environment,
            examiner,
            self._save,
            database.ids().__contains__,
        )
        examiner.keeps_worker = "gpu" in environment

    @property
    def findings(self) -> list[Finding]:
        return [*filter(None, [self.imprecise]), *self.desk.findings.values()]

    def recheck(self, stored: Finding) -> None:
        """One that still fails absorbs its duplicates; one that has been mended is closed."""
        found, verdict = replay(stored, self._examiner)
        if found:
            self.desk.adopt(replace(stored, status="open", source=self.source))
        elif stored.status in FAILING and verdict.outcome in ("judged", "rejected"):
            crashed = any(own.gate.startswith("RUN") for own in verdict.violations)
            if not crashed and stored.environment.get("gpu") == self._environment.get("gpu"):
                self._database.save(replace(stored, status="fixed"), self._environment)

    def take(self, suspect: Suspect, within_tf32: bool) -> Finding | None:
        """Returns the finding that the suspect is, or is put down to."""
        finding = self.desk.take(suspect, hurried=True)
        if finding is None:
            return self.desk.likely_cause(suspect)[0]
        if finding.family == symptoms.STATEFUL and finding.kind in ("stale", "alias"):
            self._examiner.keeps_worker = False
        if finding.family == symptoms.WRONG_RESULT:
            self.desk.adopt(finding := self._attributed(finding, within_tf32))
        return finding

    def allow_tf32(self, finding: Finding) -> None:
        self.imprecise = self.desk.findings.pop(finding.id)
        self._examiner.precision = "tf32"

    def _attributed(self, finding: Finding, within_tf32: bool) -> Finding:
        """The case has one oddity at most, so its gate can be told before it is shrunk."""
        examiner, case, violation = self._examiner, finding.case, finding.violation
        slight = violation.kind == "value" and violation.drift < _SLIGHT
        resized = case.dims != examiner.plan.reduced and not aspects(case, examiner.domain)
        cause = replace(finding.cause, slight=slight, by_shape=resized and self._passes())
        gate, kind = attribution.provisional(violation, cause)
        if (gate, kind) == ("CMP-01", "value"):
            if "dtype" in cause.aspects:
                gate = "PRC-01"
            elif cause.by_shape and not (slight and violation.drift < _ROUNDING):
                gate = "CMP-03"
            elif slight or cause.aspects:
                inquiry = Inquiry(examiner.domain, examiner, case, violation)
                inquiry.attempt(case, same_symptom=False)
                if within_tf32 and attribution.rounds_operands(inquiry, _MOSTLY):
                    gate, kind = "PRC-02", "operands"
                else:
                    gate, kind = attribution.attribute(inquiry, cause)
        return replace(finding, gate=gate, kind=kind, cause=cause)

    def _save(self, finding: Finding) -> None:
        if self._unchecked:  # Raises MachineTrouble if the device, not the kernel, is at fault.
            self._unchecked.pop().vouch(self._examiner.replayer)
        self._database.save(finding, self._environment)
