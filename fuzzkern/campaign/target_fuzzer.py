"""The search on one target: its counts, and the shifts that workers do on it."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fuzzkern.campaign.caveats import Caveats
from fuzzkern.campaign.compilers import ColdCase, ColdCases
from fuzzkern.campaign.corpus import Corpus
from fuzzkern.campaign.incidents import Incidents
from fuzzkern.errors import InternalError, UsageError
from fuzzkern.fuzzer.declared import TRITON_KERNELS, used_by
from fuzzkern.model.call_log import CallLog
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.statistics import Statistics
from fuzzkern.model.symptoms import leading
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.exercised import inapplicable_gates, tally
from fuzzkern.triage.triager import Suspect
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.channel import Message
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import Seats, WorkerExecutor, impatient
from fuzzkern.workers.launcher import AnyWorker
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.settings import Settings

_BACKLOG = 20_000
"""Suspects waiting for triage. When there are more, the search waits."""
_FALSE_STARTS = 10
_STALL_SECONDS = 60.0
"""Of workers' time with no new feature; or a quarter of all its time, if that is longer."""
_CRASHES = 5
"""So many within `_STALL_SECONDS`, and its time goes on restarts, which is no progress."""


@dataclass(frozen=True)
class Post:
    """Where a worker does its shifts."""

    target: TargetInfo
    cold: ColdCases
    log: Path
    is_over: Callable[[], bool]


class TargetFuzzer:
    def __init__(self, target: TargetInfo, settings: Settings, corpus: Corpus, log: Path) -> None:
        """`log` is for workers that replay its cases."""
        self.target, self.name, self.corpus = target, target.name, corpus
        self.limits = settings.own_limits.get(target.name, settings.limits)
        self.suspects: queue.Queue[Suspect] = queue.Queue(_BACKLOG)
        self.is_retired = False
        self._settings, self._log = settings, log
        self._kernels: dict[str, str] = {}
        self._possible: dict[str, list[Any]] = {}
        self._lock = threading.Lock()
        self._starts = corpus.starts
        self._learned: dict[str, Any] = {}
        self._notes: dict[str, str] = {}
        self._incidents = Incidents(self._notes)
        self._counts: Counter[str] = Counter()
        self._unclaimed = settings.cases or math.inf
        self._working: dict[AnyWorker, float] = {}
        self._crashes = deque([-math.inf], _CRASHES)
        self._seconds = self._since = self._slowest = self._worked = self._progressed = 0.0
        self._shifts = self._false_starts = 0
        self._hangs = False
        self.caveats = Caveats(target.domain)
        self._call_logs: dict[AnyWorker, CallLog] = {}
        self._may_cut_calls = True

    def statistics(self) -> Statistics:
        worked = self._worker_seconds()
        with self._lock:
            features = self.corpus.features
            return Statistics(
                self.name,
                str(self.target.source),
                self.target.environment,
                self.target.waive,
                self._seconds + (time.monotonic() - self._since if self._working else 0),
                sum((worker.board.counts for worker in self._working), Counter(self._counts)),
                len(features),
                len(self.corpus),
                self._notes | self.caveats.notes(),
                dict(self._kernels),
                {n: site for n, site in self._possible.items() if n not in features},
                inapplicable_gates(self.target.domain),
                worked,
            )

    @property
    def has_work(self) -> bool:
        return self._unclaimed > 0 and not (self.is_retired or self.caveats.has_too_many_errors)

    @property
    def makes_progress(self) -> bool:
        worked = self._worker_seconds()
        keeps_crashing = worked - self._crashes[0] < _STALL_SECONDS
        return worked - self._progressed < max(_STALL_SECONDS, worked / 4) and not keeps_crashing

    def replayer(self, placed: TargetInfo, seats: Seats | None = None) -> WorkerExecutor:
        return WorkerExecutor(placed, self.limits, self._log, seats)

    def claim(self) -> float:
        """A number of cases for one shift; 0 when all have been given out."""
        with self._lock:
            share = math.ceil((self._settings.cases or 0) / self._settings.workers) or math.inf
            quota = min(share, self._unclaimed) if self.has_work else 0
            self._unclaimed -= quota if self._settings.cases else 0
            return quota

    def shift(self, quota: float, post: Post) -> bool:
        """One worker's life. Returns whether it ended in a way that a sick machine would cause."""
        worker = post.target.zygote.worker(post.target.source, self.limits, post.log)
        with contextlib.closing(worker):
            job, lost, is_odd = self._begin(worker, quota), Counter[str](), False
            try:
                is_odd = self._serve(worker, job, post)
            except Interrupted:
                lost = self._incidents.interrupted(worker)
            except Death as death:
                self._drain(worker, post)
                if lost := self._incidents.killed(death, worker, post.is_over):
                    self._run_again(death, worker.board.counts["cases"] < len(job["starts"]))
                else:
                    lost = self._blame(death, worker, post) + self._incidents.stalled(death)
                    is_odd = death.phase != Phase.KERNEL
            finally:
                self._drain(worker, post)
                self._end(worker, quota, job["starts"], lost)
        return is_odd

    def _serve(self, worker: AnyWorker, job: dict[str, Any], post: Post) -> bool:
        def is_over() -> bool:
            return post.is_over() or worker.is_worn or self._call_logs[worker].is_spoiled

        def timeout() -> float:
            slowest, device = max(self._slowest, worker.board.slowest), post.target.zygote.device
            return impatient(self.limits, device, slowest) if self._hangs else self.limits.timeout

        worker.load(post.is_over)
        worker.send("search", **job)
        while (message := worker.receive(is_over, timeout))["kind"] != "done":
            if message["kind"] == "ask":
                worker.send("news", corpus=self.corpus.entries(message["heard"]))
            else:
                self._handle(message, worker, post)
        if message["spoilt"]:
            self._note_crash()
        return message["spoilt"] == "outside the kernel"

    def _begin(self, worker: AnyWorker, quota: float) -> dict[str, Any]:
        with self._lock:
            self._since = self._since if self._working else time.monotonic()
            self._working[worker] = time.monotonic()
            self._call_logs[worker] = CallLog(self._on_spoiled)
            self._shifts += 1
            starts, self._starts = self._starts, []
            return {
                "seed": zlib.crc32(f"{self._settings.seed} {self._shifts}".encode()),
                "cases": quota if self._settings.cases else None,
                "guided": self._settings.guided,
                "repeat_share": self._settings.repeat_share,
                "starts": starts,
                "may_compile": not (self._settings.compilers and self._may_cut_calls),
                "may_cut_calls": self._may_cut_calls,
                "exercised": self.caveats.exercised,
                "survey": not self.caveats.is_surveyed,
                "corpus": self.corpus.entries(),
                "shared": self._settings.guided and self._settings.workers > 1,
                "learned": self._learned,
            }

    def _end(self, worker: AnyWorker, quota: float, starts: list[str], lost: Counter[str]) -> None:
        with self._lock:
            counts = worker.board.counts + lost
            self._worked += time.monotonic() - self._working.pop(worker)
            self._seconds += 0 if self._working else time.monotonic() - self._since
            self._counts += counts
            del self._call_logs[worker]
            self._slowest = max(self._slowest, worker.board.slowest)
            self._starts += starts[counts["cases"] :]
            self._unclaimed += quota - counts["cases"] if self._settings.cases else 0

    def _on_spoiled(self, log: CallLog) -> None:
        """A call that was stopped half way may be to blame, so later workers stop none."""
        self._may_cut_calls &= not log.has_cut_calls

    def _worker_seconds(self) -> float:
        with self._lock:
            return self._worked + sum(time.monotonic() - own for own in self._working.values())

    def _drain(self, worker: AnyWorker, post: Post) -> None:
        for message in worker.drain():
            self._handle(message, worker, post)

    def _handle(self, message: Message, worker: AnyWorker, post: Post) -> None:
        match message.pop("kind"):
            case "entry" if self.corpus.offer(message["case"], message["features"]):
                self._progressed = self._worker_seconds()
            case "redundant":
                self.corpus.note_redundant(message["case"])
            case "kernels":
                self.caveats.add(exercised=[TRITON_KERNELS] * bool(message["feedback"]))
                with self._lock:
                    self._kernels |= message["feedback"]
                    self._possible |= message["possible"]
            case "cold":
                replayer, case = partial(self.replayer, post.target), Case.loads(message["case"])
                judged = partial(self._judged_elsewhere, post)
                cold = ColdCase(self.name, case, replayer, judged, self.caveats.add_error)
                post.cold.offer(cold, message["key"])
            case "suspect":
                verdict, number = Verdict.from_json(message["verdict"]), self._before(worker)
                case, number = Case.loads(message["case"]), number + message["at"]
                self._report(case, verdict, number, post, worker, message["novel"])
            case "calls":
                self._call_logs[worker].extend(message["lines"])
            case "declared":
                self.caveats.add(**message)
            case "surveyed":
                self.caveats.add(**message)
                self.caveats.is_surveyed = True
            case "note":
                self._notes.setdefault(message["outcome"], message["text"])
            case "learned" if len(message["history"]) >= len(self._learned.get("history", ())):
                self._learned = message

    def _judged_elsewhere(self, post: Post, case: Case, verdict: Verdict) -> None:
        """Takes a spare worker's verdict on a case that the search handed on."""
        with self._lock:
            self._counts.update(tally(case, self.target.domain, verdict))
        if verdict.outcome == "judged":
            self.caveats.add(used_by(case, self.target.domain, verdict.gradients))
        self._report(case, verdict, self._before(None), post)

    def _blame(self, death: Death, worker: AnyWorker, post: Post) -> Counter[str]:
        """Returns the counts for the case that the worker could not count itself."""
        self._note_crash()
        if death.how == "failed":
            self.caveats.add_error(InternalError(death.detail, death.case.decode()))
            return Counter(["cases"])
        if death.phase == Phase.IDLE or not death.case:
            self._false_starts = 0 if worker.board.counts["cases"] else self._false_starts + 1
            if self._false_starts >= _FALSE_STARTS:
                said = f"{death}\n{death.log[-1500:]}".strip()
                raise UsageError(f"{self.name}: workers end before their first case: {said}")
            return Counter()
        case, self._false_starts = Case.loads(death.case), 0
        verdict = death.verdict(case, self.target.domain)
        # Only a result that looks wrong takes enough time or memory to end a worker.
        if not verdict.violations and getattr(worker.board, "is_comparing", False):
            verdict = replace(verdict, outcome="unsettled")
        self._hangs |= any(violation.gate == "RUN-02" for violation in verdict.violations)
        if verdict.note:
            self._notes[verdict.outcome] = verdict.note
        # A remote worker's board has only counts, so the last few of its calls are lost.
        self._call_logs[worker].extend(getattr(worker.board, "calls", ""))
        number = self._before(worker) + worker.board.counts["cases"] + 1
        self._report(case, verdict, number, post, worker)
        return Counter(["cases", verdict.outcome])

    def _run_again(self, death: Death, was_starting: bool) -> None:
        """Gives a killed worker's case to the next. `_end` sees to its starting cases."""
        if death.phase != Phase.IDLE and death.case and not was_starting:
            with self._lock:
                self._starts.append(death.case.decode())

    def _note_crash(self) -> None:
        self._crashes.append(self._worker_seconds())
        with self._lock:
            self._counts["crashes"] += 1

    def _before(self, worker: AnyWorker | None) -> int:
        """Cases that other workers have run."""
        with self._lock:
            others = (other.board.counts["cases"] for other in self._working if other is not worker)
            return self._counts["cases"] + sum(others)

    def _report(
        self,
        case: Case,
        verdict: Verdict,
        number: int,
        post: Post,
        worker: AnyWorker | None = None,
        novel: bool = False,
    ) -> None:
        gpu = post.target.environment.get("gpu")
        before = self._call_logs[worker].so_far() if worker else None
        for violation in leading(verdict):
            while self.suspects.full() and not post.is_over():
                time.sleep(0.1)
            with contextlib.suppress(queue.Full):
                suspect = Suspect(
                    case,
                    violation,
                    number,
                    novel,
                    gpu,
                    verdict.proof_cost,
                    before,
                    verdict.digest,
                    verdict.outputs,
                )
                self.suspects.put_nowait(suspect)
