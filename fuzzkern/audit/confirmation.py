"""Turns an audit's suspects into stored findings, without the time that shrinking takes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from fuzzkern.audit.files import Files
from fuzzkern.audit.pair_executor import PairExecutor, TookTooLong
from fuzzkern.campaign.devices import ManagedDevice
from fuzzkern.model.executor import Effort, ExecRequest
from fuzzkern.model.finding import Finding
from fuzzkern.model.status import FAILING
from fuzzkern.store.database import Database
from fuzzkern.triage.attribution import (
    GROSS_DRIFT,
    as_rounded_operands,
    attributed,
    may_change_gate,
)
from fuzzkern.triage.recheck import replay, why_not_fixed
from fuzzkern.triage.triager import Suspect, Triager

_GATE_SECONDS = 10.0
"""For the experiments that give a finding its gate. They do not change the verdict."""


def _quick(request: ExecRequest) -> ExecRequest:
    return replace(request, effort=Effort.SEARCH)


def _spared(finding: Finding, request: ExecRequest) -> ExecRequest:
    """A wrong value needs no probes to be seen again, and no witnesses either if it is a gross
    error on ordinary values."""
    if finding.violation.kind != "value":
        return request
    is_ordinary = request.case.tensors == finding.case.tensors and not request.precision
    is_plain = {*finding.cause.aspects} <= {"cuts"}
    is_gross = is_ordinary and is_plain and finding.violation.drift > GROSS_DRIFT
    return replace(request, probes=False, gross=GROSS_DRIFT / 2 if is_gross else request.gross)


class Confirmer:
    """Confirms each suspect in a fresh worker, and gives it its gate as a run's triage does."""

    def __init__(
        self,
        executor: PairExecutor,
        files: Files,
        environment: dict[str, str],
        database: Database,
        notes: list[str],
    ) -> None:
        """It adds to `notes` what it had to leave out."""
        self._executor, self._database, self._notes = executor, database, notes
        self._environment, self._is_healthy = environment, False
        self.imprecise: Finding | None = None
        """A finding that tf32 operands would cover. Later suspects are judged as if allowed."""
        source, taken = str(files.source), database.ids().__contains__
        self.triager = Triager(
            files.name, source, executor.domain, {}, environment, executor, self._save, taken
        )

    @property
    def findings(self) -> list[Finding]:
        return [*filter(None, [self.imprecise]), *self.triager.findings.values()]

    def recheck(self, stored: Finding) -> None:
        """Replays an earlier finding. If it still fails it absorbs duplicates; if fixed, it
        closes."""
        found, verdict = replay(stored, self._executor)
        today = self._environment | {"contract": ""}  # It is inferred, so nobody has loosened it.
        if found:
            self.triager.adopt(replace(stored, status="open", source=self.triager.source))
        elif stored.status in FAILING and not why_not_fixed(stored, verdict, self._executor, today):
            self._database.save(replace(stored, status="fixed"), self._environment)

    def take(self, suspect: Suspect, within_tf32: bool, used_tf32: bool) -> Finding | None:
        """Returns the new finding that the suspect confirms, or the known one that explains it."""
        # A kernel that is seen to use tf32, which covers its error, needs one round of witnesses.
        is_tf32 = within_tf32 and used_tf32
        with self.triager.probes.adjusting(_quick if is_tf32 else lambda request: request):
            finding = self.triager.take(suspect, hurried=True)
        if finding is None:
            return self.triager.likely_cause(suspect)[0]
        if is_tf32 and finding.kind == "value":
            self.triager.adopt(finding := as_rounded_operands(finding))
        elif may_change_gate(finding):
            executor, probes = self._executor, self.triager.probes
            try:
                with probes.adjusting(partial(_spared, finding)), executor.within(_GATE_SECONDS):
                    finding = attributed(finding, executor.domain, probes, within_tf32)
            except TookTooLong as reason:
                self._notes.append(f"the search for {finding.id}'s gate was given up: {reason}")
            self.triager.adopt(finding)
        return finding

    def allow_tf32(self, finding: Finding) -> None:
        self.imprecise = self.triager.findings.pop(finding.id)
        self._executor.precision = "tf32"

    def _save(self, finding: Finding) -> None:
        if not self._is_healthy:  # Raises MachineTrouble if the device is at fault.
            ManagedDevice(self._executor.target.zygote).check_health(self._executor)
            self._is_healthy = True
        self._database.save(finding, self._environment)
