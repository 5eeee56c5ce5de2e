"""The search on one target: its corpus and counts, and the shifts that workers do on it."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from fuzzkern.cases.case import Case
from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.compilers import ColdCases
from fuzzkern.engine.deaths import Death
from fuzzkern.engine.processes import Interrupted, Worker
from fuzzkern.engine.replay import impatient
from fuzzkern.engine.settings import Settings
from fuzzkern.errors import UsageError
from fuzzkern.execution.clock import Phase
from fuzzkern.oracle.exercised import tally
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.store.statistics import Statistics
from fuzzkern.triage.desk import Suspect
from fuzzkern.triage.symptoms import leading
from fuzzkern.worker.channel import Message

_BACKLOG = 20_000
"""Suspects waiting for triage. When there are more, the search waits."""
_FALSE_STARTS = 10


class Hunt:
    def __init__(
        self,
        target: TargetInfo,
        settings: Settings,
        starts: Sequence[Case],
        keep: Callable[[str], None],
    ) -> None:
        """`keep` is given each new corpus entry."""
        self.target, self._settings, self._keep = target, settings, keep
        self.suspects: queue.Queue[Suspect] = queue.Queue(_BACKLOG)
        self.cold = ColdCases()
        self._kernels: dict[str, str] = {}
        self._possible: dict[str, list[Any]] = {}
        self._lock = threading.Lock()
        self._starts = list(dict.fromkeys(case.dumps() for case in starts))
        self._corpus: dict[str, list[str]] = {}
        self._features: set[str] = set()
        self._learned: dict[str, Any] = {}
        self._notes: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._unclaimed = settings.cases or math.inf
        self._working: list[Worker] = []
        self._seconds = self._since = self._slowest = 0.0
        self._shifts = self._false_starts = 0
        self._hangs = False

    def statistics(self) -> Statistics:
        with self._lock:
            return Statistics(
                self.target.name,
                str(self.target.source),
                self.target.environment,
                self.target.waive,
                self._seconds + (time.monotonic() - self._since if self._working else 0),
                sum((worker.board.counts for worker in self._working), Counter(self._counts)),
                len(self._features),
                len(self._corpus) if self._settings.guided else 0,
                dict(self._notes),
                dict(self._kernels),
                {n: site for n, site in self._possible.items() if n not in self._features},
            )

    @property
    def is_manned(self) -> bool:
        return bool(self._working)

    def claim(self) -> float:
        """A number of cases for one shift; 0 when all have been given out."""
        with self._lock:
            share = math.ceil((self._settings.cases or 0) / self._settings.workers) or math.inf
            quota = min(share, self._unclaimed)
            self._unclaimed -= quota if self._settings.cases else 0
            return quota

    def shift(self, quota: float, log: Path, is_over: Callable[[], bool]) -> None:
        """One worker's life."""
        zygote = self.target.zygote
        worker = Worker(zygote, self.target.source, self._settings.limits, log)
        with contextlib.closing(worker):
            job = self._begin(worker, quota)
            lost: Counter[str] = Counter()
            try:
                worker.load(is_over)
                worker.send("search", **job)

                def timeout() -> float:
                    limits, slowest = (
                        self._settings.limits,
                        max(self._slowest, worker.board.slowest),
                    )
                    return (
                        impatient(limits, zygote.device, slowest) if self._hangs else limits.timeout
                    )

                while (message := worker.receive(is_over, timeout))["kind"] != "done":
                    if message["kind"] == "ask":
                        worker.send("news", corpus=self._entries_after(message["heard"]))
                    else:
                        self._handle(message, worker, is_over)
            except Interrupted:
                pass
            except Death as death:
                self._drain(worker, is_over)
                lost = self._blame(death, worker, is_over)
            finally:
                self._drain(worker, is_over)
                self._end(worker, quota, job["starts"], lost)

    def judged_elsewhere(self, case: Case, verdict: Verdict) -> None:
        """Takes a spare worker's verdict on a case that the search handed on."""
        with self._lock:
            self._counts.update(tally(case, self.target.domain, verdict))
        self._report(case, verdict, self._before(None), False, lambda: True)

    def _begin(self, worker: Worker, quota: float) -> dict[str, Any]:
        with self._lock:
            self._since = self._since if self._working else time.monotonic()
            self._working.append(worker)
            self._shifts += 1
            starts, self._starts = self._starts, []
            return {
                "seed": zlib.crc32(f"{self._settings.seed} {self._shifts}".encode()),
                "cases": quota if self._settings.cases else None,
                "guided": self._settings.guided,
                "repeat_share": self._settings.repeat_share,
                "starts": starts,
                "may_compile": not self._settings.compilers,
                "corpus": dict(self._corpus),
                "shared": self._settings.guided and self._settings.workers > 1,
                "learned": self._learned,
            }

    def _entries_after(self, count: int) -> dict[str, list[str]]:
        with self._lock:
            return dict(islice(self._corpus.items(), count, None))

    def _end(self, worker: Worker, quota: float, starts: list[str], lost: Counter[str]) -> None:
        with self._lock:
            counts = worker.board.counts + lost
            self._working.remove(worker)
            self._seconds += 0 if self._working else time.monotonic() - self._since
            self._counts += counts
            self._slowest = max(self._slowest, worker.board.slowest)
            self._starts += starts[counts["cases"] :]
            self._unclaimed += quota - counts["cases"] if self._settings.cases else 0

    def _drain(self, worker: Worker, is_over: Callable[[], bool]) -> None:
        for message in worker.drain():
            self._handle(message, worker, is_over)

    def _handle(self, message: Message, worker: Worker, is_over: Callable[[], bool]) -> None:
        match message.pop("kind"):
            case "entry" if not self._features.issuperset(message["features"]):
                with self._lock:
                    self._features.update(message["features"])
                    self._corpus[message["case"]] = message["features"]
                if self._settings.guided:
                    self._keep(message["case"])
            case "kernels":
                with self._lock:
                    self._kernels |= message["feedback"]
                    self._possible |= message["possible"]
            case "cold":
                self.cold.offer(Case.loads(message["case"]), message["key"])
            case "suspect":
                verdict, number = Verdict.from_json(message["verdict"]), self._before(worker)
                case, number = Case.loads(message["case"]), number + message["at"]
                self._report(case, verdict, number, message["novel"], is_over)
            case "note":
                self._notes.setdefault(message["outcome"], message["text"])
            case "learned" if len(message["history"]) >= len(self._learned.get("history", ())):
                self._learned = message

    def _blame(self, death: Death, worker: Worker, is_over: Callable[[], bool]) -> Counter[str]:
        """Returns the counts for the case that the worker could not count itself."""
        if (death.phase == Phase.IDLE and death.how != "failed") or not death.case:
            self._false_starts = 0 if worker.board.counts["cases"] else self._false_starts + 1
            if self._false_starts >= _FALSE_STARTS:
                said = f"{death}\n{death.log[-1500:]}".strip()
                raise UsageError(f"{self.target.name}: workers end before their first case: {said}")
            return Counter()
        case = Case.loads(death.case)
        verdict = death.verdict(case, self.target.domain)
        self._hangs |= any(violation.gate == "RUN-02" for violation in verdict.violations)
        if verdict.note:
            self._notes["error" if death.how == "failed" else "invalid"] = verdict.note
        number = self._before(worker) + worker.board.counts["cases"] + 1
        self._report(case, verdict, number, False, is_over)
        return Counter(["cases", verdict.outcome])

    def _before(self, worker: Worker | None) -> int:
        """Cases that other workers have run."""
        with self._lock:
            others = (other.board.counts["cases"] for other in self._working if other is not worker)
            return self._counts["cases"] + sum(others)

    def _report(
        self, case: Case, verdict: Verdict, number: int, novel: bool, is_over: Callable[[], bool]
    ) -> None:
        for violation in leading(verdict):
            while self.suspects.full() and not is_over():
                time.sleep(0.1)
            with contextlib.suppress(queue.Full):
                self.suspects.put_nowait(Suspect(case, violation, number, novel))
