"""The one thread of a run that writes to the workdir. The others hand it what is to be written."""

from __future__ import annotations

import contextlib
import json
import queue
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from fuzzkern.engine.progress import Progress
from fuzzkern.engine.settings import Settings
from fuzzkern.errors import UsageError
from fuzzkern.store import rows
from fuzzkern.store.connection import now
from fuzzkern.store.statistics import Sample, Statistics
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.finding import Finding
from fuzzkern.triage.life import FAILING

_MOST_WARNINGS = 100
_SAMPLE_SECONDS = 600.0
"""Of search, between two points of coverage. They are closer early on, and while it grows."""


class Scribe:
    def __init__(self, workdir: Workdir, targets: Iterable[str], progress: Progress) -> None:
        self._workdir, self._progress = workdir, progress
        self.database = workdir.database(create=True)
        self.stored = {
            own.id: own for name in targets for own in self.database.findings(name, hidden=True)
        }
        """The targets' findings as they were when the run began."""
        self.failure: UsageError | None = None
        """Set once a write has failed. The run should then end."""
        self._waiting: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._latest: dict[str, Finding] = {}
        self._unsaved: dict[str, Finding] = {}
        self._saved: dict[str, Statistics] = {}
        self._sampled: dict[str, Sample] = {}
        self._run = 0

    def later(self, write: Callable[[], object]) -> None:
        """From any thread."""
        self._waiting.put(partial(self._carefully, write))

    def save(self, finding: Finding, environment: Mapping[str, str]) -> None:
        """From any thread. `environment` is where the finding was just seen, or seen to pass."""
        self._waiting.put(partial(self._note, finding, environment))

    def save_evidence(self, finding_id: str, evidence: Mapping[str, Any]) -> None:
        """From any thread."""
        self.later(partial(self.database.save_evidence, finding_id, evidence))

    def begin(self, settings: Settings) -> None:
        self._run = self.database.start_run(settings.seed, asdict(settings))

    def write(self, patience: float = 0.0) -> None:
        """What is waiting now; a flood of hits must not keep this thread from its deadlines."""
        with contextlib.suppress(queue.Empty):
            self._waiting.get(timeout=patience)()
            for _ in range(self._waiting.qsize()):
                self._waiting.get_nowait()()

    def checkpoint(self, targets: list[Statistics], last: bool = False) -> None:
        self._progress.targets = targets
        self._carefully(partial(self._save_all, targets, last))

    def _save_all(self, targets: list[Statistics], last: bool) -> None:
        with self.database.transaction():
            statuses = {name: self.database.save(own) for name, own in self._unsaved.items()}
            for own in targets:
                if own != self._saved.get(own.target):
                    self.database.save_statistics(self._run, own)
                self._sample(own, last)
            warnings = [*self._progress.warnings[:_MOST_WARNINGS], str(self.failure or "")]
            self.database.history.add_warnings(self._run, filter(None, warnings))
            if last:
                self.database.end_run(self._run)
        for name, status in statuses.items():
            self._show(replace(self._unsaved.pop(name), status=status))
        self._saved = {own.target: own for own in targets}

    def _sample(self, own: Statistics, last: bool) -> None:
        before = self._sampled.get(own.target, Sample(self._run, "", 0.0, 0, 0))
        gap = min(before.seconds / (8 if own.features > before.features else 2), _SAMPLE_SECONDS)
        if own.counts["cases"] > before.cases and (last or own.seconds - before.seconds > gap):
            sample = Sample(self._run, now(), own.seconds, own.counts["cases"], own.features)
            self.database.history.add_sample(own.target, sample)
            self._sampled[own.target] = sample

    def _note(self, finding: Finding, environment: Mapping[str, str]) -> None:
        """A finding is shown only once it is stored."""
        before, self._latest[finding.id] = self._latest.get(finding.id), finding
        if before and {**vars(before), "hits": 0} == {**vars(finding), "hits": 0}:
            self._unsaved[finding.id] = finding  # One more hit can wait for the next checkpoint.
            if shown := self._progress.findings.get(finding.id):
                self._progress.findings[finding.id] = replace(shown, hits=finding.hits)
            return
        self._unsaved.pop(finding.id, None)
        if status := self._carefully(partial(self.database.save, finding, environment)):
            self._show(replace(finding, status=status))
        else:
            document = json.dumps(rows.summary(rows.to_row(finding)))
            self._progress.warn(f"this finding could not be stored: {document}")

    def _show(self, finding: Finding) -> None:
        progress, name = self._progress, finding.id
        earlier = getattr(self.stored.get(name), "status", None)
        progress.findings.pop(name, None) if finding.status not in FAILING else None
        progress.fixed.pop(name, None)
        progress.ignored.discard(name)
        progress.new.discard(name)
        if finding.status in FAILING:
            progress.findings[name] = finding
            progress.new |= {name} if earlier in (None, "fixed", "waived") else set()
        elif finding.status == "fixed" and earlier != "fixed":
            progress.fixed[name] = finding
        elif finding.status == "ignored":
            progress.ignored.add(name)

    def _carefully(self, write: Callable[[], Any]) -> Any:
        """If the disk fills up, the space held in reserve takes the run's last writes."""
        for _ in range(2):
            try:
                return write()
            except (sqlite3.OperationalError, OSError) as error:
                self.failure = self.failure or self._workdir.cannot_write(error)
                self._workdir.release_reserve()
                time.sleep(0.01)
        return None
