"""Queues a run's writes from any thread, and carries them out on the one that calls `write`."""

from __future__ import annotations

import contextlib
import json
import queue
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from fuzzkern.campaign.progress import Progress
from fuzzkern.errors import UsageError
from fuzzkern.model.finding import Finding
from fuzzkern.model.statistics import Sample, Statistics
from fuzzkern.model.status import FAILING
from fuzzkern.store import rows
from fuzzkern.store.connection import is_busy, is_damage, now, transaction
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.settings import Settings

_MOST_WARNINGS = 100
_QUIET_LOCK_SECONDS = 2.0
"""Another program may hold the database for this long before the run says so."""
_SAMPLE_SECONDS = 600.0
"""The longest gap between coverage samples. They are closer early on, and while it grows."""


class _Write(NamedTuple):
    action: Callable[[], Any]
    """Is called inside a transaction."""
    done: Callable[[Any], object] = lambda _: None
    """Is given the action's result, once that is committed."""
    failed: Callable[[], object] = lambda: None


class StoreWriter:
    def __init__(self, workdir: Workdir, targets: Iterable[str], progress: Progress) -> None:
        self._workdir, self._progress = workdir, progress
        self.database = workdir.database(create=True)
        stored = (f for name in targets for f in self.database.findings(name, hidden=True))
        self.stored = {finding.id: finding for finding in stored}
        """The targets' findings as they were when the run began."""
        self.failure: UsageError | None = None
        """Set once a write has failed. The run should then end."""
        self._waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._latest: dict[str, Finding] = {}
        self._unsaved: dict[str, Finding] = {}
        self._saved: dict[str, Statistics] = {}
        self._sampled: dict[str, Sample] = {}
        self._run = 0
        self._pending: deque[_Write] = deque()
        """Writes to the database, in order. They stay here while another program holds its lock."""
        self._locked_since: float | None = None
        self._has_warned = False
        self.may_wait = True
        """Whether `finish` waits for that lock. It may be cleared in a signal handler."""

    def later(self, write: Callable[[], object]) -> None:
        """Queues a write to a file other than the database."""
        self._waiting.put(partial(self._try_write, write))

    def save(self, finding: Finding, environment: Mapping[str, str]) -> None:
        """Queues a finding. `environment` is where it was just seen to fail, or to pass."""
        self._waiting.put(partial(self._queue_finding, finding, environment))

    def save_evidence(self, finding_id: str, evidence: Mapping[str, Any]) -> None:
        """Queues what reports show of a finding."""
        write = _Write(partial(self.database.save_evidence, finding_id, evidence))
        self._waiting.put(partial(self._pending.append, write))

    def begin(self, settings: Settings) -> None:
        def started(run: int) -> None:
            self._run = run

        start = partial(self.database.start_run, settings.seed, asdict(settings))
        self._pending.append(_Write(start, started))
        self._write_pending()

    def write(self, patience: float = 0.0) -> None:
        """Writes only what is queued by now, so that a flood of hits cannot delay a deadline."""
        with contextlib.suppress(queue.Empty):
            self._waiting.get(timeout=patience)()
            for _ in range(self._waiting.qsize()):
                self._waiting.get_nowait()()
        self._write_pending()

    def checkpoint(self, targets: list[Statistics], last: bool = False) -> None:
        self._progress.targets = targets
        save = _Write(partial(self._save_all, targets, last), partial(self._saved_all, targets))
        self._pending.append(save)
        self._write_pending()
        if self._pending and not last:  # The next checkpoint covers this one.
            self._pending.pop()

    def finish(self, watch: Callable[[], object] = lambda: None) -> None:
        """After the last checkpoint: waits until all is stored, or until `may_wait` is cleared."""
        while self._pending and self.may_wait:
            watch()
            self._write_pending()
        if self._pending:
            cause = OSError("the run was stopped while another program held fuzzkern.db locked")
            self.failure = self.failure or self._workdir.cannot_write(cause)
        while self._pending:
            self._pending.popleft().failed()

    def _write_pending(self) -> None:
        while self._pending:
            write = self._pending[0]
            try:
                committed = self._try_write(partial(self._commit, write.action))
            except sqlite3.OperationalError:
                self._note_lock()
                return
            if self._has_warned:
                self._progress.warnings.append("fuzzkern.db is free again")
            self._locked_since, self._has_warned = None, False
            self._pending.popleft()
            write.done(*committed) if committed else write.failed()

    def _commit(self, action: Callable[[], Any]) -> tuple[Any]:
        with transaction(self.database.connection, patience=0):
            return (action(),)

    def _note_lock(self) -> None:
        self._locked_since = self._locked_since or time.monotonic()
        if not self._has_warned and time.monotonic() - self._locked_since > _QUIET_LOCK_SECONDS:
            self._has_warned = True
            self._progress.warnings.append(
                f"another program holds {self._workdir.path / 'fuzzkern.db'} locked; the search"
                " goes on, and the run waits to store what it finds"
            )

    def _save_all(self, targets: list[Statistics], last: bool) -> dict[str, str]:
        """Saves counts, hits and warnings. Returns the status of each finding that had hits."""
        statuses = {name: self.database.save(finding) for name, finding in self._unsaved.items()}
        for statistics in targets:
            if statistics != self._saved.get(statistics.target):
                self.database.save_statistics(self._run, statistics)
            self._sample(statistics, last)
        warnings = [*self._progress.warnings[:_MOST_WARNINGS], str(self.failure or "")]
        self.database.history.add_warnings(self._run, filter(None, warnings))
        if last:
            self.database.end_run(self._run)
        return statuses

    def _saved_all(self, targets: list[Statistics], statuses: Mapping[str, str]) -> None:
        for name, status in statuses.items():
            self._update_progress(replace(self._unsaved.pop(name), status=status))
        self._saved = {statistics.target: statistics for statistics in targets}

    def _sample(self, stats: Statistics, last: bool) -> None:
        before = self._sampled.get(stats.target, Sample(self._run, "", 0.0, 0, 0))
        gap = min(before.seconds / (8 if stats.features > before.features else 2), _SAMPLE_SECONDS)
        if stats.counts["cases"] > before.cases and (last or stats.seconds - before.seconds > gap):
            sample = Sample(self._run, now(), stats.seconds, stats.counts["cases"], stats.features)
            self.database.history.add_sample(stats.target, sample)
            self._sampled[stats.target] = sample

    def _queue_finding(self, finding: Finding, environment: Mapping[str, str]) -> None:
        """Schedules the finding's write. It appears in `Progress` only once that is committed."""
        before, self._latest[finding.id] = self._latest.get(finding.id), finding
        if before and {**vars(before), "hits": 0} == {**vars(finding), "hits": 0}:
            self._unsaved[finding.id] = finding  # One more hit can wait for the next checkpoint.
            if shown := self._progress.findings.get(finding.id):
                self._progress.findings[finding.id] = replace(shown, hits=finding.hits)
            return
        self._unsaved.pop(finding.id, None)
        self._pending.append(
            _Write(
                partial(self.database.save, finding, environment),
                lambda status: self._update_progress(replace(finding, status=status)),
                partial(self._rescue, finding),
            )
        )

    def _rescue(self, finding: Finding) -> None:
        """Prints a finding that could not be stored, and keeps its case for the next run."""
        document = json.dumps(rows.summary(rows.to_row(finding)))
        self._progress.warn(f"this finding could not be stored: {document}")
        if finding.status in FAILING:
            with contextlib.suppress(OSError):
                self._workdir.add_to_corpus(finding.target, finding.case.dumps())

    def _update_progress(self, finding: Finding) -> None:
        progress, name = self._progress, finding.id
        earlier = getattr(self.stored.get(name), "status", None)
        progress.findings.pop(name, None) if finding.status not in FAILING else None
        progress.fixed.pop(name, None)
        progress.ignored.discard(name)
        progress.new.discard(name)
        if finding.status in FAILING:
            progress.findings[name] = finding
            was = getattr(self.stored.get(name), "severity", None)
            is_worse = was and finding.severity and finding.severity > was
            progress.new |= {name} if earlier in (None, "fixed", "waived") or is_worse else set()
        elif finding.status == "fixed" and earlier != "fixed":
            progress.fixed[name] = finding
        elif finding.status == "ignored":
            progress.ignored.add(name)

    def _try_write(self, write: Callable[[], Any]) -> Any:
        """Calls `write`. If the disk is full, frees the reserved space and tries once more.

        Returns None if the write fails. Raises OperationalError if the database is locked.
        """
        for _ in range(2):
            try:
                return write()
            except (sqlite3.DatabaseError, OSError) as error:
                is_outside = isinstance(error, sqlite3.OperationalError | OSError)
                if is_busy(error) or not (is_outside or is_damage(error)):
                    raise
                self.failure = self.failure or self._workdir.cannot_write(error)
                self._workdir.release_reserve()
                time.sleep(0.01)
        return None
