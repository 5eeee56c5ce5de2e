"""The state that all search workers of one target share: cases left, counts and suspects."""

from __future__ import annotations

import bisect
import math
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuzzkern.campaign.caveats import Caveats
from fuzzkern.campaign.compilers import ColdCases
from fuzzkern.campaign.corpus import Corpus
from fuzzkern.campaign.incidents import Incidents
from fuzzkern.campaign.suspect_queue import SuspectQueue
from fuzzkern.fuzzer.declared import TRITON_KERNELS, used_by
from fuzzkern.fuzzer.profiling import ProfilerSlot
from fuzzkern.model.call_log import CallLog
from fuzzkern.model.case import Case
from fuzzkern.model.screen_mode import ScreenMode
from fuzzkern.model.statistics import SCREEN, Statistics, structures
from fuzzkern.model.symptoms import leading
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.exercised import inapplicable_gates, tally
from fuzzkern.triage.triager import Suspect
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.executor import WorkerExecutor, WorkerSlots, hang_timeout
from fuzzkern.workers.launcher import AnyWorker
from fuzzkern.workers.settings import Settings

_STALL_SECONDS = 60.0
"""Worker time with no new feature that counts as a stall; or a quarter of all, if longer."""
_CASES_A_CRASH, _MOST_FATAL = 20, 32
"""With fewer cases between crashes, new workers are told of the cases that crashed."""
_CRASHES = 5
"""This many within `_STALL_SECONDS` also count as a stall: the time goes on restarts."""
_LOWERED = {
    ScreenMode.BATCH: "value variants ran with no CUDA graph",
    ScreenMode.OFF: "value variants were not screened",
}


@dataclass(frozen=True)
class Turn:
    """A stretch of time in which one search thread runs workers for one target on one device."""

    target: TargetInfo
    cold_cases: ColdCases
    log: Path
    is_over: Callable[[], bool]
    on_loaded: Callable[[], None] = lambda: None
    """Is called whenever a search worker has loaded the harness."""


class TargetFuzzer:
    def __init__(self, target: TargetInfo, settings: Settings, corpus: Corpus, log: Path) -> None:
        """`log` is the log file of the workers that replay its cases."""
        self.target, self.name, self.corpus = target, target.name, corpus
        self.limits = settings.own_limits.get(target.name, settings.limits)
        self.suspects = SuspectQueue(target.domain, in_order=settings.must_repeat)
        self.caveats = Caveats(target.domain)
        self.notes: dict[str, str] = {}
        self.incidents = Incidents(self.notes)
        self.profiler = ProfilerSlot()
        self.learned: dict[str, Any] = {}
        """What one worker's search has learned, which the next starts from."""
        self.is_retired = self.has_hung = False
        self.false_starts = self._workers_started = 0
        self._settings, self._log, self._lock = settings, log, threading.Lock()
        self._kernels: dict[str, str] = {}
        self._possible: dict[str, list[Any]] = {}
        self._ruled_out: set[str] = set()
        self._starts, self._unclaimed = corpus.starts, settings.cases or math.inf
        self._counts: Counter[str] = Counter()
        self._running: dict[AnyWorker, float] = {}
        """When each live worker started."""
        self._crashes = deque([-math.inf], _CRASHES)
        self._seconds = self._busy_since = self._slowest = self._worked = self._progressed = 0.0
        self._discoveries: list[float] = []
        """The worker seconds at which each corpus entry was found."""
        self._may_cut_calls = True
        is_screened = settings.screen and settings.repeat_share < 1
        self._screen = ScreenMode.GRAPH if is_screened else ScreenMode.OFF
        self.runs_ahead = is_screened and not settings.cases
        """Whether workers may run several cases together. A crash there hides which it was."""
        self._fatal: deque[str] = deque(maxlen=_MOST_FATAL)
        """The latest cases that ended their worker, which the next is to steer away from."""

    def statistics(self) -> Statistics:
        worked = self.worker_seconds()
        with self._lock:
            features, ruled_out = self.corpus.features, self._ruled_out
            missed = [(name, line) for name, line in self._possible.items() if name not in features]
            return Statistics(
                self.name,
                str(self.target.source),
                self.target.environment,
                self.target.waive,
                self._seconds + (time.monotonic() - self._busy_since if self._running else 0),
                sum((worker.status.counts for worker in self._running), Counter(self._counts)),
                len(features),
                len(self.corpus),
                self.notes | self.caveats.notes(),
                dict(self._kernels),
                {name: line for name, line in missed if name not in ruled_out},
                inapplicable_gates(self.target.domain),
                worked,
                {name: line for name, line in missed if name in ruled_out},
            )

    @property
    def has_work(self) -> bool:
        return self._unclaimed > 0 and self.is_usable

    @property
    def is_usable(self) -> bool:
        return not (self.is_retired or self.caveats.has_too_many_errors)

    @property
    def makes_progress(self) -> bool:
        worked = self.worker_seconds()
        keeps_crashing = worked - self._crashes[0] < _STALL_SECONDS
        return worked - self._progressed < max(_STALL_SECONDS, worked / 4) and not keeps_crashing

    @property
    def learning_rate(self) -> float:
        """Corpus entries a second, over the later half of its workers' time."""
        worked = self.worker_seconds()
        recent = len(self._discoveries) - bisect.bisect(self._discoveries, worked / 2)
        return recent / max(worked / 2, 1)

    def executor(self, target: TargetInfo, slots: WorkerSlots | None = None) -> WorkerExecutor:
        return WorkerExecutor(target, self.limits, self._log, slots)

    def timeout(self, worker: AnyWorker, device: str) -> float:
        """Returns the seconds allowed for one kernel call, which are fewer after a hang."""
        slowest = max(self._slowest, worker.status.slowest)
        return hang_timeout(self.limits, device, slowest) if self.has_hung else self.limits.timeout

    def claim_cases(self) -> float:
        """Returns how many cases the next worker may run; 0 when all have been given out."""
        with self._lock:
            share = math.ceil((self._settings.cases or 0) / self._settings.workers) or math.inf
            quota = min(share, self._unclaimed) if self.has_work else 0
            self._unclaimed -= quota if self._settings.cases else 0
            return quota

    def add_worker(self, worker: AnyWorker, quota: float) -> dict[str, Any]:
        """Starts counting the worker's time, and returns the fields of its search job."""
        with self._lock:
            self._busy_since = self._busy_since if self._running else time.monotonic()
            self._running[worker] = time.monotonic()
            self._workers_started += 1
            starts, self._starts = self._starts, []
            is_crashing = self._counts["crashes"] * _CASES_A_CRASH > structures(self._counts)
            return {
                "seed": zlib.crc32(f"{self._settings.seed} {self._workers_started}".encode()),
                "cases": quota if self._settings.cases else None,
                "guided": self._settings.guided,
                "repeat_share": self._settings.repeat_share,
                "starts": starts,
                "may_compile": not (self._settings.compilers and self._may_cut_calls),
                "may_cut_calls": self._may_cut_calls,
                "screen": self._screen if self._may_cut_calls else ScreenMode.OFF,
                "runs_ahead": self.runs_ahead and self._may_cut_calls,
                "screen_share": self._settings.screen_share,
                "structures_first": self._settings.structures_first,
                "exercised": self.caveats.exercised,
                "survey": not self.caveats.is_surveyed,
                "corpus": self.corpus.entries(),
                "shared": self._settings.guided and self._settings.workers > 1,
                "learned": self.learned,
                "fatal": list(self._fatal) if is_crashing else [],
            }

    def remove_worker(
        self, worker: AnyWorker, quota: float, starts: list[str], uncounted: Counter[str]
    ) -> None:
        """Adds a finished worker's counts to the totals, and takes back the cases it left."""
        with self._lock:
            counts = worker.status.counts + uncounted
            self._worked += time.monotonic() - self._running.pop(worker)
            self._seconds += 0 if self._running else time.monotonic() - self._busy_since
            self._counts += counts
            self._slowest = max(self._slowest, worker.status.slowest)
            self._starts += starts[counts["cases"] :]
            self._unclaimed += quota - counts["cases"] if self._settings.cases else 0

    def run_again(self, case: str) -> None:
        with self._lock:
            self._starts.append(case)

    def lower_screen(self, mode: ScreenMode, why: str) -> None:
        """Tells later workers to screen in no higher mode than this."""
        with self._lock:
            if mode < self._screen:
                self._screen, self.notes[SCREEN] = mode, f"{_LOWERED[mode]}, as {why}"

    def on_log_spoiled(self, log: CallLog) -> None:
        """Keeps later workers from stopping a call half way, if such a call may be to blame."""
        self._may_cut_calls &= not log.has_cut_calls

    def note_progress(self) -> None:
        self._progressed = self.worker_seconds()
        bisect.insort(self._discoveries, self._progressed)

    def note_crash(self) -> None:
        self._crashes.append(self.worker_seconds())
        with self._lock:
            self._counts["crashes"] += 1

    def add_kernels(self, feedback: dict[str, str], possible: dict[str, list[Any]]) -> None:
        """Records the kind of feedback that each kernel gives, and the features it could reach."""
        self.caveats.add(exercised=[TRITON_KERNELS] * bool(feedback))
        with self._lock:
            self._kernels |= feedback
            self._possible |= possible

    def rule_out(self, features: list[str]) -> None:
        """Records features of its kernels that no case can reach."""
        with self._lock:
            self._ruled_out.update(features)

    def add_cold_verdict(self, turn: Turn, case: Case, verdict: Verdict) -> None:
        """Counts and reports a case that the search left to a spare worker to compile and run."""
        with self._lock:
            self._counts.update(tally(case, self.target.domain, verdict))
        if verdict.outcome == "judged":
            self.caveats.add(used_by(case, self.target.domain, verdict.gradients))
        else:
            self.notes.setdefault(verdict.outcome, verdict.note[:500])
        self.report(turn, case, verdict, self.cases_run())

    def structures_run(self) -> int:
        with self._lock:
            return structures(sum((w.status.counts for w in self._running), self._counts))

    def add_large_verdict(self, turn: Turn, case: Case, verdict: Verdict) -> None:
        """Reports a large case. These are counted apart, and only if they were judged."""
        with self._lock:
            self._counts["large"] += verdict.outcome == "judged"
        self.report(turn, case, verdict, self.cases_run())

    def cases_run(self, excluding: AnyWorker | None = None) -> int:
        with self._lock:
            others = (worker for worker in self._running if worker is not excluding)
            return self._counts["cases"] + sum(worker.status.counts["cases"] for worker in others)

    def report(
        self,
        turn: Turn,
        case: Case,
        verdict: Verdict,
        number: int,
        call_log: CallLog | None = None,
        novel: bool = False,
    ) -> None:
        """Queues a suspect for each leading violation. Waits while the queue is full."""
        gpu = turn.target.environment.get("gpu")
        before = None if call_log is None else call_log.so_far()
        details = verdict.proof_cost, before, verdict.digest, verdict.outputs
        with self._lock:
            # A worker that died has told no cost.
            if verdict.violations and (verdict.device_lost or not verdict.cost):
                self._fatal.append(case.dumps())
            self._counts["refused"] += any(v.harm and v.harm.is_refusal for v in verdict.violations)
        cost = verdict.cost + verdict.proof_cost
        for violation in leading(verdict):
            while self.suspects.is_full and not turn.is_over():
                time.sleep(0.1)
            if not self.suspects.is_full:
                self.suspects.put(Suspect(case, violation, number, novel, gpu, *details, cost))

    def worker_seconds(self) -> float:
        with self._lock:
            return self._worked + sum(time.monotonic() - start for start in self._running.values())
