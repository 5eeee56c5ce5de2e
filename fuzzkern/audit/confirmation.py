"""Turns an audit's suspects into stored findings, without the time that shrinking takes."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.audit.files import Files
from fuzzkern.audit.pair_executor import PairExecutor
from fuzzkern.campaign.devices import ManagedDevice
from fuzzkern.model import symptoms
from fuzzkern.model.finding import Finding
from fuzzkern.model.status import FAILING
from fuzzkern.store.database import Database
from fuzzkern.triage import attribution
from fuzzkern.triage.analysis import FailureAnalysis, replay
from fuzzkern.triage.triager import Suspect, Triager


class Confirmer:
    """Confirms each suspect in a fresh worker, and gives it its gate as a run's triage does."""

    def __init__(
        self,
        executor: PairExecutor,
        files: Files,
        environment: dict[str, str],
        database: Database,
    ) -> None:
        self._executor, self._database = executor, database
        self._environment, self._name = environment, files.name
        self.source = str(files.source)
        self._unchecked = [ManagedDevice(executor.target.zygote)]
        self.imprecise: Finding | None = None
        """A finding that tf32 operands would cover. Later suspects are judged as if allowed."""
        self.triager = Triager(
            files.name,
            self.source,
            executor.domain,
            {},
            environment,
            executor,
            self._save,
            database.ids().__contains__,
        )

    @property
    def findings(self) -> list[Finding]:
        return [*filter(None, [self.imprecise]), *self.triager.findings.values()]

    def recheck(self, stored: Finding) -> None:
        """One that still fails absorbs its duplicates; one that has been mended is closed."""
        found, verdict = replay(stored, self._executor)
        if found:
            self.triager.adopt(replace(stored, status="open", source=self.source))
        elif stored.status in FAILING and verdict.outcome in ("judged", "rejected"):
            is_hidden = symptoms.hidden_by(stored.violation, verdict)
            if not is_hidden and stored.environment.get("gpu") == self._environment.get("gpu"):
                self._database.save(replace(stored, status="fixed"), self._environment)

    def take(self, suspect: Suspect, within_tf32: bool) -> Finding | None:
        """Returns the finding that the suspect is, or is put down to."""
        finding = self.triager.take(suspect, hurried=True)
        if finding is None:
            return self.triager.likely_cause(suspect)[0]
        if finding.family == symptoms.WRONG_RESULT:
            self.triager.adopt(finding := self._attributed(finding, within_tf32))
        return finding

    def allow_tf32(self, finding: Finding) -> None:
        self.imprecise = self.triager.findings.pop(finding.id)
        self._executor.precision = "tf32"

    def _attributed(self, finding: Finding, within_tf32: bool) -> Finding:
        """The finding keeps its case. Only the aspects that it does not need are taken off."""
        analysis = FailureAnalysis(
            self._executor.domain, self._executor, finding.case, finding.violation
        )
        analysis.allow_for(finding.reproduced)
        analysis.attempt(finding.case, same_symptom=False)  # For the verdict that goes with it.
        analysis.shrinker().ablate()
        cause = analysis.cause(with_rule=False)
        # An error that tf32 covers is slight, whatever another bug does at other sizes.
        cause = replace(cause, slight=cause.slight or within_tf32)
        gate, kind = attribution.attribute(analysis, cause)
        slight = cause.slight or kind in attribution.LOST_PRECISION
        return replace(finding, gate=gate, kind=kind, cause=replace(cause, slight=slight))

    def _save(self, finding: Finding) -> None:
        if self._unchecked:  # Raises MachineTrouble if the device, not the kernel, is at fault.
            self._unchecked.pop().vouch(self._executor)
        self._database.save(finding, self._environment)
