"""A run: search and triage in threads, and this one as the only writer to the workdir."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from fuzzkern.cases.battery import battery
from fuzzkern.cases.case import Case
from fuzzkern.cases.nominal import nominal_case
from fuzzkern.cases.seeds import seed_cases
from fuzzkern.engine.cache import own_cache, trim_cache
from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.clerk import Clerk, Deadlines
from fuzzkern.engine.hunt import Hunt
from fuzzkern.engine.replay import Replayer
from fuzzkern.engine.settings import Settings
from fuzzkern.store.statistics import Statistics
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.finding import Finding
from fuzzkern.triage.life import HIDDEN

_SHIFT_SECONDS = 120.0
"""When targets outnumber workers, they take turns of at most this length."""
_INTERRUPT_GRACE_SECONDS = 3.0
_SAVE_EVERY_SECONDS = 1.0
_TRIM_EVERY_SECONDS = 120.0


@dataclass
class Progress:
    """How a run stands."""

    seconds: float = 0.0
    searching: bool = True
    targets: list[Statistics] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    """Those that failed in this run, and are stored."""
    new: set[str] = field(default_factory=set)
    """Ids of those among them that were unknown, or known as fixed."""
    warnings: list[str] = field(default_factory=list)


class Campaign:
    def __init__(self, targets: Sequence[TargetInfo], settings: Settings, workdir: Workdir) -> None:
        """The caller holds the workdir's lock."""
        self._settings, self._workdir = settings, workdir
        self._database = workdir.database(create=True)
        self._stored = {own.id: own for own in self._database.findings(hidden=True)}
        self._writes: queue.SimpleQueue[Finding | Callable[[], None] | Exception] = (
            queue.SimpleQueue()
        )
        self._unsaved: dict[str, Finding] = {}
        self._deadlines, self._stop = Deadlines(each=settings.shrink_seconds), threading.Event()
        self._progress = Progress()
        self._hunts = [self._hunt(target) for target in targets]
        taken = set(self._stored)
        self._clerks = [
            Clerk(target, self._replayer(target), self._deadlines, self._writes.put, taken)
            for target in targets
        ]
        self._started = time.monotonic()

    def interrupt(self, grace: float = _INTERRUPT_GRACE_SECONDS) -> None:
        """Safe in a signal handler."""
        self._wind_down(grace, grace)

    def run(self, watch: Callable[[Progress], None] = lambda _: None) -> Progress:
        settings = self._settings
        run = self._database.start_run(settings.seed, asdict(settings))
        searchers = [self._thread(self._search, slot) for slot in range(settings.workers)]
        threads = [*searchers, *(self._thread(self._triage, at) for at in range(len(self._hunts)))]
        spares = range(len(self._hunts) * settings.compilers)
        threads += [self._thread(self._compile, at % len(self._hunts)) for at in spares]
        threads += [self._thread(self._trim_cache, 0)]
        saved = 0.0
        try:
            while any(thread.is_alive() for thread in threads):
                self._write(patience=0.1)
                self._apply_limits(searching=any(thread.is_alive() for thread in searchers))
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    saved = time.monotonic()
                    self._checkpoint(run)
                watch(self._progress)
            self._write(patience=0)
            self._keep_unexamined()
            self._checkpoint(run)
            self._database.end_run(run)
        finally:
            self._wind_down(0, 0)
            for thread in threads:
                thread.join()
            self._database.close()
        return self._progress

    def _search(self, slot: int) -> None:
        rounds = math.ceil(len(self._hunts) / self._settings.workers)
        turn = min(_SHIFT_SECONDS, (self._settings.seconds or math.inf) / rounds)
        if rounds == 1 or (self._settings.cases and not self._settings.seconds):
            turn = math.inf
        waiting = [*self._hunts[slot % len(self._hunts) :], *self._hunts[: slot % len(self._hunts)]]
        while waiting and not self._stop.is_set():
            hunt, ends = waiting[0], time.monotonic() + turn

            def is_over(ends: float = ends) -> bool:
                return self._stop.is_set() or time.monotonic() > ends

            log = self._workdir.log(hunt.target.name, f"search{slot}")
            while not is_over() and (quota := hunt.claim()):
                hunt.shift(quota, log, is_over)
            if not is_over():
                waiting.remove(hunt)
            # The least searched goes next; one that another worker is on keeps gaining time.
            waiting.sort(key=lambda own: (own.is_manned, own.statistics().seconds))

    def _compile(self, at: int) -> None:
        hunt = self._hunts[at]
        hunt.cold.work(self._replayer(hunt.target), hunt.judged_elsewhere, self._is_search_over)

    def _trim_cache(self, _: int) -> None:
        trimmed = time.monotonic()
        while (cache := own_cache()) and not self._is_search_over():
            time.sleep(0.05)
            if time.monotonic() - trimmed > _TRIM_EVERY_SECONDS:
                trimmed = time.monotonic()
                trim_cache(cache)

    def _is_search_over(self) -> bool:
        return self._stop.is_set() or not self._deadlines.searching

    def _triage(self, at: int) -> None:
        hunt = self._hunts[at]
        own = (f for f in self._stored.values() if f.target == hunt.target.name)
        self._clerks[at].work([f for f in own if f.status != "duplicate"], hunt.suspects)

    def _apply_limits(self, searching: bool) -> None:
        settings, progress = self._settings, self._progress
        progress.seconds, progress.searching = time.monotonic() - self._started, searching
        self._deadlines.searching = searching
        if settings.max_findings and self._rediscovered() >= settings.max_findings:
            self._wind_down(0, 0)
        elif progress.seconds > (settings.seconds or math.inf):
            # A hang that was met just before the end still needs one timeout to confirm.
            self._wind_down(settings.grace, settings.grace + settings.limits.timeout)

    def _rediscovered(self) -> int:
        """Findings that this run's search has hit, leaving out any that is still being shrunk."""
        shrinking = {clerk.shrinking for clerk in self._clerks}
        return sum(
            own.id not in shrinking and own.hits > getattr(self._stored.get(own.id), "hits", 0)
            for own in self._progress.findings.values()
        )

    def _wind_down(self, shrinking: float, confirming: float) -> None:
        now, deadlines = time.monotonic(), self._deadlines
        deadlines.shrinking = min(deadlines.shrinking, now + shrinking)
        deadlines.confirming = min(deadlines.confirming, now + confirming)
        self._stop.set()

    def _write(self, patience: float) -> None:
        with contextlib.suppress(queue.Empty):
            item = self._writes.get(timeout=patience) if patience else self._writes.get_nowait()
            while True:
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, Finding):
                    self._note(item)
                else:
                    item()
                item = self._writes.get_nowait()

    def _note(self, finding: Finding) -> None:
        progress, before = self._progress, self._progress.findings.get(finding.id)
        if before and {**vars(before), "hits": 0} == {**vars(finding), "hits": 0}:
            self._unsaved[finding.id] = finding  # One more hit can wait for the next checkpoint.
        else:
            self._unsaved.pop(finding.id, None)
            self._database.save(finding)
        if finding.status in (*HIDDEN, "fixed"):
            progress.findings.pop(finding.id, None)
            progress.new.discard(finding.id)
            return
        progress.findings[finding.id] = finding
        if getattr(self._stored.get(finding.id), "status", "fixed") in ("fixed", "waived"):
            progress.new.add(finding.id)

    def _checkpoint(self, run: int) -> None:
        while self._unsaved:
            self._database.save(self._unsaved.popitem()[1])
        self._progress.targets = [hunt.statistics() for hunt in self._hunts]
        for statistics, clerk in zip(self._progress.targets, self._clerks, strict=True):
            statistics.counts["unconfirmed"] = clerk.desk.unconfirmed
            statistics.counts["unexamined"] = len(clerk.unexamined)
            self._database.save_statistics(run, statistics)

    def _keep_unexamined(self) -> None:
        """Suspects that triage had no time for go into the corpus, so the next run starts there."""
        for hunt, clerk in zip(self._hunts, self._clerks, strict=True):
            for case in clerk.unexamined:
                self._workdir.add_to_corpus(hunt.target.name, case.dumps())

    def _hunt(self, target: TargetInfo) -> Hunt:
        self._progress.warnings += (
            f"{target.name}: {name} is only ever {dim.low} or {dim.high};"
            f" a range is written ({dim.low}, {dim.high})"
            for name, dim in target.domain.dims.items()
            if dim.looks_like_a_range
        )
        starts: list[Case] = [nominal_case(target.domain)]
        if self._settings.battery:
            starts = list(battery(target.domain))
        elif self._settings.guided:
            stored, complaints = self._workdir.corpus(target.name)
            self._progress.warnings += complaints
            starts += [*seed_cases(target.source), *stored]

        starts[1:1] = map(Case.loads, self._settings.starts)

        def keep(case: str) -> None:
            self._writes.put(partial(self._workdir.add_to_corpus, target.name, case))

        return Hunt(target, self._settings, starts, keep)

    def _replayer(self, target: TargetInfo) -> Replayer:
        log = self._workdir.log(target.name, "replay")
        return Replayer(target, self._settings.limits, log)

    def _thread(self, work: Callable[[int], None], argument: int) -> threading.Thread:
        def reporting() -> None:
            try:
                work(argument)
            except Exception as error:
                self._writes.put(error)

        thread = threading.Thread(target=reporting, daemon=True)
        thread.start()
        return thread
