"""Feeds one target's suspects to triage, and keeps triage within its deadlines."""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fuzzkern.cases.case import Case
from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.replay import Replayer
from fuzzkern.engine.settings import Settings
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.triage.desk import Desk, Suspect
from fuzzkern.triage.finding import Finding
from fuzzkern.triage.inquiry import replay
from fuzzkern.triage.prober import OutOfTime
from fuzzkern.triage.symptoms import family

_MOST_UNEXAMINED = 10
_IDLE_SECONDS = 20.0
"""An idle replay worker is ended after this, to free its memory on the device."""


@dataclass
class Deadlines:
    """Moments on the monotonic clock, which the campaign brings forward as it winds down."""

    searching: bool = True
    shrinking: float = math.inf
    confirming: float = math.inf
    each: float = Settings.shrink_seconds
    """Seconds to shrink one finding."""


class Clerk:
    def __init__(
        self,
        target: TargetInfo,
        replayer: Replayer,
        deadlines: Deadlines,
        save: Callable[[Finding], None],
        taken: set[str],
    ) -> None:
        self._target, self._replayer, self._deadlines = target, replayer, deadlines
        self._save, self._taken = save, taken
        self.desk = Desk(
            target.name,
            str(target.source),
            target.domain,
            target.waive,
            target.environment | replayer.limits.recorded(),
            replayer,
            self._store,
            taken.__contains__,
        )
        self.shrinking: str | None = None
        """The id of a new finding that may yet turn out to be a known one."""
        self.unexamined: list[Case] = []
        """Suspects that no known bug could explain, and for which time ran out."""
        replayer.deadline = lambda: deadlines.confirming

    def work(self, stored: Sequence[Finding], suspects: queue.Queue[Suspect]) -> None:
        suspect = None
        try:
            for finding in stored:
                self._recheck(finding)
            for finding in list(self.desk.findings.values()):
                if not finding.minimised and finding.id in self.desk.findings:
                    self.minimise(self.desk.findings[finding.id])
            while suspect := self._next(suspects):
                self._take(suspect)
        except OutOfTime:
            pass
        finally:
            self._replayer.close()
        while suspect or not suspects.empty():
            self._set_aside(suspect or suspects.get())
            suspect = None

    def minimise(self, finding: Finding) -> None:
        usual, cap = self._replayer.deadline, time.monotonic() + self._deadlines.each
        self._replayer.deadline = lambda: min(cap, self._deadlines.shrinking)
        try:
            self.desk.minimise(finding)
        except OutOfTime:
            pass  # It resumes in the next run.
        finally:
            self._replayer.deadline = usual

    def _take(self, suspect: Suspect) -> None:
        if time.monotonic() > self._deadlines.shrinking:
            # Without shrinking, a second bug of a family cannot be told from the first.
            if any(own.family == family(suspect.violation) for own in self.desk.findings.values()):
                self._set_aside(suspect)
                return
        try:
            if finding := self.desk.take(suspect, hurried=self._deadlines.shrinking < math.inf):
                self.minimise(finding)
        finally:
            self.shrinking = None

    def _set_aside(self, suspect: Suspect) -> None:
        if len(self.unexamined) < _MOST_UNEXAMINED and not self.desk.likely_cause(suspect)[0]:
            self.unexamined.append(suspect.case)

    def _next(self, suspects: queue.Queue[Suspect]) -> Suspect | None:
        idle_since = time.monotonic()
        while time.monotonic() < self._deadlines.confirming:
            searching = self._deadlines.searching
            try:
                return suspects.get(timeout=0.05)
            except queue.Empty:
                if not searching:
                    break
                if time.monotonic() - idle_since > _IDLE_SECONDS:
                    self._replayer.close()
        return None

    def _recheck(self, finding: Finding) -> None:
        """Only a finding that still fails may absorb new suspects."""
        waiver = replace(finding.violation, gate=finding.gate, kind=finding.kind).waiver
        found, verdict = replay(finding, self._replayer)
        source = str(self._target.source)
        if waiver(self._target.waive) and finding.source == source:
            finding = replace(finding, status="waived")
            self._save(finding)
        elif found and finding.status in ("fixed", "waived"):
            finding = replace(finding, status="regressed" if finding.status == "fixed" else "open")
        if found:
            self.desk.adopt(replace(finding, source=source))
        elif finding.status in ("open", "regressed") and self._proves_mended(finding, verdict):
            self._save(replace(finding, status="fixed"))

    def _proves_mended(self, finding: Finding, verdict: Verdict) -> bool:
        """Passing on another device, or as another file's namesake, proves nothing."""
        same_device = finding.environment.get("gpu") == self._target.environment.get("gpu")
        crashed = any(violation.gate.startswith("RUN") for violation in verdict.violations)
        ran = verdict.outcome in ("judged", "rejected") and not crashed
        return ran and same_device and finding.source == str(self._target.source)

    def _store(self, finding: Finding) -> None:
        if finding.id not in self._taken:
            self._taken.add(finding.id)
            self.shrinking = finding.id
        self._save(finding)
