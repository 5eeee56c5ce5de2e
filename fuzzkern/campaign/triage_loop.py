"""Feeds one target's suspects to triage, and keeps triage within its deadlines."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fuzzkern.campaign.devices import ManagedDevice, choose_device
from fuzzkern.campaign.recheck import fresh_evidence, recheck
from fuzzkern.campaign.suspect_queue import SuspectQueue, Symptom, symptom_of
from fuzzkern.errors import InternalError
from fuzzkern.model.case import Case
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.status import FAILING
from fuzzkern.triage.absorption import is_shelved
from fuzzkern.triage.triager import Suspect, Triager
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.settings import Settings

_MOST_UNEXAMINED = 10
_MOST_HURRIED = 3
_COMPILING_SECONDS = 10.0
"""On a GPU a new shape can take seconds to compile. `minimize` has no such limit."""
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
        self.shrinking: set[str] = set()
        """Ids of new findings that may yet turn out to be known ones."""
        self._waiting: list[str] = []
        """Ids of the findings that are still to be shrunk in this run."""
        self._hurried: Counter[Symptom] = Counter()
        """How often each symptom has been confirmed ahead of shrinking."""
        self.unexamined: list[Case] = []
        """Suspects that no known bug could explain, and for which time or the machine gave out."""
        self.unchecked: set[str] = set()
        """Ids of stored failing findings whose replay proved nothing."""
        self.on_error: Callable[[InternalError], None] = _raise
        """Is given each failure of fuzzkern's own code, after which triage goes on."""
        self.triager.skipped = self._set_aside
        executor.deadline = lambda: deadlines.confirming

    def work(self, stored: Sequence[Finding], suspects: SuspectQueue) -> None:
        """Rechecks the stored findings, then takes suspects until the search or time ends."""
        if not suspects.in_order and "gpu" in self._target.environment:
            self.triager.probes.compiling_seconds = _COMPILING_SECONDS
        self.unchecked = {finding.id for finding in stored if finding.status in FAILING}
        try:
            for finding in stored:
                self._on(finding.environment.get("gpu"), partial(self._recheck, finding))
            self._waiting = [f.id for f in self.triager.findings.values() if not f.minimised]
            self._shrink_waiting(suspects)
            while suspect := self._next(suspects):
                self._take(suspect)
                self._shrink_waiting(suspects)
        except (OutOfTime, Interrupted):
            pass
        finally:
            self._executor.close()
            self.shrinking = set()
        while left := suspects.get():
            self._set_aside(left[1])

    def _shrink_waiting(self, suspects: SuspectQueue) -> None:
        """Shrinks the worst first. Between probes it confirms what may be a new or a worse bug."""
        findings, probes = self.triager.findings, self.triager.probes
        while waiting := [findings[name] for name in self._waiting if name in findings]:
            finding = min(waiting, key=lambda each: each.rank[0])
            self._waiting.remove(finding.id)
            if not suspects.in_order:
                probes.before_each = partial(self._confirm_urgent, suspects, finding)
            try:
                gpu = finding.environment.get("gpu")
                self._on(gpu, partial(self.minimise, finding), self._device.name)
            finally:
                probes.before_each = lambda: None
            self.shrinking = self.shrinking & {*self._waiting}

    def _confirm_urgent(self, suspects: SuspectQueue, shrinking: Finding) -> None:
        """Raises OutOfTime, to put `shrinking` off, if it is minor and a worse finding waits."""
        probes, findings = self.triager.probes, self.triager.findings
        if not (urgent := suspects.get(wanted=self._is_urgent)):
            return
        symptom, suspect = urgent
        self._hurried[symptom] += 1
        if suspect.gpu != self.triager.environment.get("gpu"):
            return suspects.put(suspect)
        with probes.paused():
            self._examine(suspect)
        is_worse = (findings[n].rank[0] < shrinking.rank[0] for n in self._waiting if n in findings)
        if shrinking.severity is Severity.MINOR and any(is_worse):
            self._waiting.append(shrinking.id)
            raise OutOfTime

    def _is_urgent(self, symptom: Symptom) -> bool:
        return self._hurried[symptom] < _MOST_HURRIED and not self._is_known(symptom)

    def _is_known(self, symptom: Symptom) -> bool:
        """Whether an open finding of its family is as bad."""
        return any(
            known.family == symptom.family
            and not is_shelved(known)
            and (known.severity or Severity.CRITICAL) >= symptom.severity
            for known in self.triager.findings.values()
        )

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
            if known.id in self._waiting:
                continue
            if known.id == finding.id or known.case != before.get(known.id, known).case:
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
        # Without shrinking, a second bug of a family cannot be told from the first.
        is_known = self._is_known(symptom_of(suspect, self._target.domain))
        is_hopeless = is_known and time.monotonic() > self._deadlines.shrinking
        examine = partial(self._examine, suspect)
        # What may be a new bug does not wait while other targets' findings are shrunk.
        with contextlib.nullcontext() if is_known else self._executor.urgently():
            # Any device of the suspect's model will do, and staying saves a worker's start.
            if is_hopeless or not self._on(suspect.gpu, examine, self._device.name):
                self._set_aside(suspect)

    def _examine(self, suspect: Suspect) -> None:
        try:
            finding = self.triager.take(suspect, hurried=self._deadlines.shrinking < math.inf)
        except (OutOfTime, Interrupted):
            self._set_aside(suspect)
            raise
        self._waiting += [finding.id] if finding else []

    def _set_aside(self, suspect: Suspect) -> None:
        before = suspect.before
        may_be_our_doing = before and before.has_cut_calls and before.log.is_spoiled
        if len(self.unexamined) >= _MOST_UNEXAMINED or may_be_our_doing:
            return
        if not self.triager.likely_cause(suspect)[0]:
            self.unexamined.append(suspect.case)

    def _next(self, suspects: SuspectQueue) -> Suspect | None:
        idle_since = time.monotonic()
        while time.monotonic() < self._deadlines.confirming:
            searching = self._deadlines.searching
            self._executor.make_room()
            if waiting := suspects.get(patience=0.05):
                return waiting[1]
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
            if finding.minimised:  # Any other is rated as it is shrunk.
                if (rated := self.triager.rate(seen.finding, seen.violation)) != seen.finding:
                    self.triager.adopt(rated)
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
            self.shrinking = self.shrinking | {finding.id}
        self._records.save(finding, self.triager.environment)
