"""Feeds one target's suspects to triage, and keeps triage within its deadlines."""

from __future__ import annotations

import contextlib
import math
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fuzzkern.campaign.devices import ManagedDevice, choose_device
from fuzzkern.campaign.recheck import fresh_evidence, recheck
from fuzzkern.errors import InternalError
from fuzzkern.model.case import Case
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.finding import Finding
from fuzzkern.model.status import FAILING
from fuzzkern.model.symptoms import family
from fuzzkern.triage.triager import Suspect, Triager
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.settings import Settings

_MOST_UNEXAMINED = 10
_IDLE_SECONDS = 20.0
"""An idle worker is ended after this, to free its memory on the device."""


@dataclass
class Deadlines:
    """Moments on the monotonic clock, which the campaign brings forward as it winds down."""

    searching: bool = True
    shrinking: float = math.inf
    confirming: float = math.inf
    each: float = Settings.shrink_seconds
    """Seconds to shrink one finding."""


@dataclass(frozen=True)
class Records:
    """Where a `TriageLoop`'s results go."""

    save: Callable[[Finding, Mapping[str, str]], object]
    """Also given the environment that the finding was just replayed in."""
    save_evidence: Callable[[str, Mapping[str, Any]], object]
    warn: Callable[[str], object]
    taken: set[str]
    """The ids in use."""
    evidenced: Mapping[str, str] | None
    """The kernel hash that each finding's evidence shows; None if no evidence is wanted."""


def _raise(error: InternalError) -> None:
    raise error


class TriageLoop:
    def __init__(
        self,
        executor: WorkerExecutor,
        devices: Sequence[ManagedDevice],
        deadlines: Deadlines,
        records: Records,
    ) -> None:
        """The executor starts on the first device, and moves to wherever a suspect arose."""
        self._target = target = executor.target
        self._executor, self._deadlines, self._records = executor, deadlines, records
        self._devices, self._device = devices, devices[0]
        self.triager = Triager(
            target.name,
            str(target.source),
            target.domain,
            target.waive,
            target.environment | executor.limits.recorded(),
            executor,
            self._store,
            records.taken.__contains__,
        )
        self.shrinking: str | None = None
        """The id of a new finding that may yet turn out to be a known one."""
        self.unexamined: list[Case] = []
        """Suspects that no known bug could explain, and for which time or the machine gave out."""
        self.unchecked: set[str] = set()
        """Ids of stored failing findings whose replay proved nothing."""
        self.on_error: Callable[[InternalError], None] = _raise
        """Is given each failure of fuzzkern's own code, after which triage goes on."""
        self.triager.skipped = self._set_aside
        executor.deadline = lambda: deadlines.confirming

    def work(self, stored: Sequence[Finding], suspects: queue.Queue[Suspect]) -> None:
        """Rechecks the stored findings, then takes suspects until the search or time ends."""
        suspect = None
        self.unchecked = {finding.id for finding in stored if finding.status in FAILING}
        try:
            for finding in stored:
                self._on(finding.environment.get("gpu"), partial(self._recheck, finding))
            for finding in list(self.triager.findings.values()):
                if not finding.minimised and finding.id in self.triager.findings:
                    resume = partial(self.minimise, self.triager.findings[finding.id])
                    self._on(finding.environment.get("gpu"), resume)
            while suspect := self._next(suspects):
                self._take(suspect)
        except (OutOfTime, Interrupted):
            pass
        finally:
            self._executor.close()
        while suspect or not suspects.empty():
            self._set_aside(suspect or suspects.get())
            suspect = None

    def minimise(self, finding: Finding) -> None:
        usual, cap = self._executor.deadline, time.monotonic() + self._deadlines.each
        before = dict(self.triager.findings)
        self._executor.deadline = lambda: min(cap, self._deadlines.shrinking)
        try:
            with contextlib.suppress(OutOfTime):  # It resumes in the next run.
                self.triager.minimise(finding)
        finally:
            self._executor.deadline = usual
        # It may have been merged into another, whose case is then the one that changed.
        for known in list(self.triager.findings.values()):
            if known.id == finding.id or known.case != before[known.id].case:
                self._gather(known)

    def _gather(self, finding: Finding) -> None:
        if self._records.evidenced is not None and finding.status != "waived":
            if evidence := fresh_evidence(finding, self._executor):
                self._records.save_evidence(finding.id, evidence)

    def _on(self, gpu: str | None, task: Callable[[], None], first: str = "") -> bool:
        """Runs the task on a healthy device of that model, `first` if it can. False if none did."""
        devices = sorted(self._devices, key=lambda device: device.name != first)
        if not (chosen := choose_device(devices, self._target, gpu, self._executor.is_late)):
            return False
        self._device, placed = chosen
        self._executor.move(placed)
        self.triager.environment = placed.environment | self._executor.limits.recorded()
        try:
            task()
        except MachineTrouble as trouble:
            self._executor.close()
            self._device.report(trouble)
            return False
        except InternalError as error:
            self.on_error(error)
        return True

    def _take(self, suspect: Suspect) -> None:
        if time.monotonic() > self._deadlines.shrinking:
            # Without shrinking, a second bug of a family cannot be told from the first.
            if family(suspect.violation) in (f.family for f in self.triager.findings.values()):
                self._set_aside(suspect)
                return

        def examine() -> None:
            if finding := self.triager.take(suspect, hurried=self._deadlines.shrinking < math.inf):
                self.minimise(finding)

        try:
            # Any device of the suspect's model will do, and staying saves a worker's start.
            if not self._on(suspect.gpu, examine, self._device.name):
                self._set_aside(suspect)
        finally:
            self.shrinking = None

    def _set_aside(self, suspect: Suspect) -> None:
        before = suspect.before
        may_be_our_doing = before and before.has_cut_calls and before.log.is_spoiled
        if len(self.unexamined) >= _MOST_UNEXAMINED or may_be_our_doing:
            return
        if not self.triager.likely_cause(suspect)[0]:
            self.unexamined.append(suspect.case)

    def _next(self, suspects: queue.Queue[Suspect]) -> Suspect | None:
        idle_since = time.monotonic()
        while time.monotonic() < self._deadlines.confirming:
            searching = self._deadlines.searching
            self._executor.make_room()
            with contextlib.suppress(queue.Empty):
                return suspects.get(timeout=0.05)
            if not searching:
                break
            if time.monotonic() - idle_since > _IDLE_SECONDS:
                self._executor.close()
        return None

    def _recheck(self, finding: Finding) -> None:
        """Only a finding that still fails may absorb new suspects."""
        seen = recheck(finding, self._executor)
        if seen.result != "unknown":
            self.unchecked.discard(finding.id)
        if seen.violation:
            if seen.finding.status == finding.status:
                self.triager.findings[finding.id] = finding  # No news, so no health check.
            self.triager.adopt(seen.finding)
            shown = (self._records.evidenced or {}).get(finding.id)
            if finding.minimised and shown != self.triager.environment.get("kernel"):
                self._gather(replace(finding, violation=seen.violation))
        elif seen.finding.status != finding.status:
            self._records.save(seen.finding, self.triager.environment)
        elif seen.result == "unknown" and finding.status in FAILING:
            self._records.warn(f"{finding.id} stays {finding.status}, unchecked: {seen.detail}")

    def _store(self, finding: Finding) -> None:
        known = self.triager.findings.get(finding.id)
        if finding.status != "duplicate" and (known is None or known.case != finding.case):
            self._device.check_health(self._executor)
        if finding.id not in self._records.taken:
            self._records.taken.add(finding.id)
            self.shrinking = finding.id
        self._records.save(finding, self.triager.environment)
