"""Runs a campaign. Search and triage get threads; the caller's thread writes to the workdir."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from fuzzkern.campaign.compilers import ColdCases
from fuzzkern.campaign.corpus import Corpus
from fuzzkern.campaign.devices import ManagedDevice
from fuzzkern.campaign.kept_cases import KeptCases
from fuzzkern.campaign.large_cases import LargeCaseLoop
from fuzzkern.campaign.progress import Progress
from fuzzkern.campaign.scheduler import TargetScheduler
from fuzzkern.campaign.search_worker import SearchWorker
from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.campaign.target_fuzzer import TargetFuzzer, Turn
from fuzzkern.campaign.triage_loop import Deadlines, Records, TriageLoop
from fuzzkern.errors import UsageError
from fuzzkern.model.severity import Severity
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.cache import remove_oldest, trim_cache
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.executor import WorkerSlots
from fuzzkern.workers.launcher import MachineTrouble, WorkerLauncher
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.settings import Settings

_INTERRUPT_GRACE_SECONDS = 3.0
_STRAGGLER_SECONDS = 3.0
"""How long past the last deadline to wait for a thread whose worker is stuck in the driver."""
_SAVE_EVERY_SECONDS = 1.0
_TIDY_EVERY_SECONDS = 10.0
_TROUBLE_SECONDS = (10.0, 600.0)
"""How long a run waits when no device is healthy: a tenth of its length, within these bounds."""
_FEWEST_REPLAY_WORKERS = 4
_LOAD_SECONDS = 120.0
"""A turn waits so long for its first worker to load the harness."""
_FIRST_TURN_SECONDS = {"cpu": 20.0, "cuda": 10.0}
"""Most bugs show at once, and a target's kernels go on compiling between its turns."""


class Campaign:
    def __init__(
        self,
        targets: Sequence[TargetInfo],
        settings: Settings,
        workdir: Workdir,
        launchers: Sequence[WorkerLauncher] = (),
    ) -> None:
        """The caller holds the workdir's lock. `launchers` are further devices to use."""
        self._settings, self._workdir = settings, workdir
        self.progress = Progress()
        self.progress.warnings += {t.environment.get("engine_note", "") for t in targets} - {""}
        self._writer = writer = StoreWriter(workdir, (t.name for t in targets), self.progress)
        by_name = {launcher.name: launcher for launcher in (targets[0].zygote, *launchers)}
        self._devices = [ManagedDevice(launcher) for launcher in by_name.values()]
        self._deadlines, self._stopped = Deadlines(each=settings.shrink_seconds), False
        self._errors: list[Exception] = []
        self._last_case = math.inf
        """Set once minor findings make up `max_findings`."""
        self._fuzzers = [self._make_fuzzer(target) for target in targets]
        served = writer.database.worker_seconds()
        self._scheduler = TargetScheduler(self._fuzzers, settings, served=served)
        ids, replaying = writer.database.ids(), max(settings.workers, _FEWEST_REPLAY_WORKERS)
        slots = WorkerSlots(replaying, reserve=replaying // 2)
        evidenced = None if settings.battery else writer.database.evidenced()
        records = Records(writer.save, writer.save_evidence, self.progress.warn, ids, evidenced)
        self._triage_loops: dict[TargetFuzzer, TriageLoop] = {}
        for fuzzer in self._fuzzers:
            executor = fuzzer.executor(fuzzer.target, slots)
            triage = TriageLoop(executor, self._devices, self._deadlines, records)
            triage.on_error, self._triage_loops[fuzzer] = fuzzer.caveats.add_error, triage
        self._kept = {target.name: KeptCases(target, workdir, writer) for target in targets}
        self._troubles = dict.fromkeys(by_name, "")
        self._started = self._healthy_at = time.monotonic()

    def interrupt(self, grace: float = _INTERRUPT_GRACE_SECONDS) -> None:
        """Stops the search, and gives triage `grace` seconds. Safe in a signal handler."""
        self._writer.may_wait = False
        self._wind_down(grace, grace)

    def run(self, watch: Callable[[Progress], None] = lambda _: None) -> Progress:
        """Fuzzes until a limit is reached. A broken harness ends only its target's search; its
        error, or any InternalError, is raised once the run is over."""
        threads: list[threading.Thread] = []
        try:
            self._writer.begin(self._settings)
            searchers = self._start(threads)
            saved = 0.0
            while any(thread.is_alive() for thread in threads) and not self._is_overdue():
                self._writer.write(patience=0.1)
                self._apply_limits(searching=any(thread.is_alive() for thread in searchers))
                self._watch_devices()
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    saved = time.monotonic()
                    self._checkpoint()
                watch(self.progress)
            self._finish()
            self._writer.finish(partial(watch, self.progress))
            watch(self.progress)
        finally:
            self._wind_down(0, 0)
            for thread in threads:
                thread.join(self._deadlines.confirming + _STRAGGLER_SECONDS - time.monotonic())
            self._writer.database.close()
        internal_errors = (error for fuzzer in self._fuzzers for error in fuzzer.caveats.errors)
        if error := self._writer.failure or next(iter((*internal_errors, *self._errors)), None):
            raise error
        return self.progress

    def _start(self, threads: list[threading.Thread]) -> list[threading.Thread]:
        """Starts all threads and adds them to `threads`. Returns those that search."""
        settings, devices = self._settings, self._devices[: self._settings.workers]
        cold = [ColdCases() for _ in devices]
        for slot in range(settings.workers):
            at = slot % len(devices)
            threads.append(self._thread(partial(self._search, slot, devices[at], cold[at])))
        searchers = list(threads)
        if settings.large_cases:
            large = partial(self._run_large_cases, list(searchers), devices[0], cold[0])
            threads.append(self._thread(large))
            searchers += threads[-1:] if settings.cases and not settings.seconds else []
        for cases in cold * settings.compilers:
            threads.append(self._thread(partial(cases.work, self._is_search_over)))
        for fuzzer, triage in self._triage_loops.items():
            threads.append(self._thread(partial(self._triage, fuzzer, triage)))
        threads.append(self._thread(self._tidy))
        return searchers

    def _search(self, slot: int, device: ManagedDevice, cold: ColdCases) -> None:
        while not self._stopped and any(fuzzer.has_work for fuzzer in self._fuzzers):
            if not device.is_usable(self._is_search_over):
                time.sleep(0.1)
                continue
            if (fuzzer := self._scheduler.acquire(device.refused)) is None:
                return
            try:
                self._take_turn(fuzzer, device, cold, slot)
            except MachineTrouble as trouble:
                device.report(trouble)
            except Interrupted:
                pass
            finally:
                self._scheduler.release(fuzzer)

    def _take_turn(
        self, fuzzer: TargetFuzzer, device: ManagedDevice, cold: ColdCases, slot: int
    ) -> None:
        def turn_end() -> float:
            """Each turn doubles the target's time, until turns have their full length."""
            first = _FIRST_TURN_SECONDS[device.launcher.device.partition(":")[0]]
            length = min(max(first, fuzzer.worker_seconds()), self._scheduler.turn_seconds)
            return time.monotonic() + length

        ends, leaving, has_loaded = time.monotonic() + _LOAD_SECONDS, False, False

        def on_loaded() -> None:
            """The turn starts now, or a harness that is slow to import would never get a case."""
            nonlocal ends, has_loaded
            ends, has_loaded = ends if has_loaded else turn_end(), True

        def is_over() -> bool:
            nonlocal ends, leaving
            if not leaving and time.monotonic() > ends:
                ends = turn_end()
                leaving = not self._scheduler.may_stay(fuzzer, device.refused)
            return leaving or self._stopped or fuzzer.is_retired or bool(device.trouble)

        if (loaded := device.load_target(fuzzer.target, self._is_search_over)) is None:
            reason = device.refused[fuzzer.name]
            self.progress.warn(f"{device.name} leaves out {fuzzer.name}: {reason}")
            return
        log = self._workdir.log(fuzzer.name, f"search{slot}")
        turn = Turn(loaded, cold, log, is_over, on_loaded)
        try:
            while not is_over() and (quota := fuzzer.claim_cases()):
                if SearchWorker(fuzzer, turn).run(quota):
                    device.require_health(self._is_search_over)
        except UsageError as error:
            device.require_health(self._is_search_over)
            self._retire(fuzzer, error)

    def _run_large_cases(
        self, searchers: Sequence[threading.Thread], device: ManagedDevice, cold: ColdCases
    ) -> None:
        def turn_of(fuzzer: TargetFuzzer) -> Turn | None:
            is_over, log = self._is_search_over, self._workdir.log(fuzzer.name, "large")
            loaded = None if device.trouble else device.load_target(fuzzer.target, is_over)
            return Turn(loaded, cold, log, is_over) if loaded else None

        loop = LargeCaseLoop(self._fuzzers, self._settings, turn_of, self._is_search_over)
        if self._settings.seconds or not self._settings.cases:
            return loop.beside_the_search()
        for thread in searchers:
            thread.join()
        return loop.after_the_search()

    def _triage(self, fuzzer: TargetFuzzer, triage: TriageLoop) -> None:
        stored = (f for f in self._writer.stored.values() if f.target == fuzzer.name)
        try:
            triage.work([f for f in stored if f.status != "duplicate"], fuzzer.suspects)
        except UsageError as error:
            self._retire(fuzzer, error)

    def _retire(self, fuzzer: TargetFuzzer, error: UsageError) -> None:
        fuzzer.is_retired = True
        self._errors.append(error)
        if not all(other.is_retired for other in self._fuzzers):
            self.progress.warn(f"the run goes on without {fuzzer.name}: {error}")

    def _tidy(self) -> None:
        caps, tidied = self._settings.caps, -math.inf
        while not self._is_search_over():
            if time.monotonic() - tidied > _TIDY_EVERY_SECONDS:
                tidied = time.monotonic()
                remove_oldest(self._workdir.logs(), caps.logs)
                trim_cache(caps.cache)
                self._workdir.require_room(caps.workdir)
            time.sleep(0.05)

    def _is_search_over(self) -> bool:
        return self._stopped or not self._deadlines.searching

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._deadlines.confirming + _STRAGGLER_SECONDS

    def _apply_limits(self, searching: bool) -> None:
        settings, progress = self._settings, self.progress
        progress.seconds, progress.searching = time.monotonic() - self._started, searching
        self._deadlines.searching = searching
        if self._has_enough_findings():
            self._wind_down(0, 0)
        elif self._writer.failure:
            self.interrupt()
        elif progress.seconds > (settings.seconds or math.inf):
            # A hang that was met just before the end still needs one timeout to confirm.
            timeout = max(fuzzer.limits.timeout for fuzzer in self._fuzzers)
            self._wind_down(settings.grace, settings.grace + timeout)

    def _watch_devices(self) -> None:
        for device in self._devices:
            if bool(device.trouble) != bool(self._troubles[device.name]):
                news = f"is out of use: {device.trouble}" if device.trouble else "is back in use"
                self.progress.warnings.append(f"{device.name} {news}")
            self._troubles[device.name] = device.trouble
        in_use = list(self._troubles.items())[: self._settings.workers]
        if not all(trouble for _, trouble in in_use):
            self._healthy_at, self.progress.trouble = time.monotonic(), ""
            return
        self.progress.trouble = "; ".join(f"{name}: {trouble}" for name, trouble in in_use)
        least, most = _TROUBLE_SECONDS
        length = self._settings.seconds or (0 if self._settings.cases else math.inf)
        if time.monotonic() - self._healthy_at > min(max(length / 10, least), most):
            self._wind_down(0, 0)

    def _has_enough_findings(self) -> bool:
        """Counts the findings that this run's search has hit, except those still being shrunk.

        Minor ones end the run only once the search has had a while to find a worse one.
        """
        settings, stored = self._settings, self._writer.stored
        if not settings.max_findings:
            return False
        shrinking = set[str]().union(*(triage.shrinking for triage in self._triage_loops.values()))
        shrunk = (f for f in self.progress.findings.values() if f.id not in shrinking)
        hit = [f for f in shrunk if f.hits > getattr(stored.get(f.id), "hits", 0)]
        counting = [finding for finding in hit if finding.reaches(settings.min_severity)]
        if sum(f.severity is not Severity.MINOR for f in counting) >= settings.max_findings:
            return True
        if len(counting) < settings.max_findings:
            return False
        cases = sum(fuzzer.structures_run() for fuzzer in self._fuzzers)
        further = settings.cases_past_minor * len(self._fuzzers)
        self._last_case = min(self._last_case, cases + further)
        if further and cases >= self._last_case:
            self._stopped = True  # Triage goes on with the suspects that are waiting.
        return not further

    def _wind_down(self, shrinking: float, confirming: float) -> None:
        now, deadlines = time.monotonic(), self._deadlines
        deadlines.shrinking = min(deadlines.shrinking, now + shrinking)
        deadlines.confirming = min(deadlines.confirming, now + confirming)
        self._stopped = True

    def _checkpoint(self, last: bool = False) -> None:
        targets = [fuzzer.statistics() for fuzzer in self._fuzzers]
        failing = Counter(f.target for f in self.progress.counting(self._settings.min_severity))
        for statistics, fuzzer in zip(targets, self._fuzzers, strict=True):
            triage, kept = self._triage_loops[fuzzer], self._kept[fuzzer.name]
            kept.update(triage.triager.unexplained, fuzzer.caveats.errors)
            statistics.notes = {**statistics.notes, **kept.notes}
            statistics.counts += Counter(
                unconfirmed=triage.triager.unconfirmed,
                cleared=triage.triager.cleared,
                unexamined=len(triage.unexamined),
                unchecked=len(triage.unchecked) * last,
                errors=len(fuzzer.caveats.errors),
                failing=failing[fuzzer.name],
            )
        if last:
            self._writer.write()
        self._writer.checkpoint(targets, last)

    def _finish(self) -> None:
        """Prunes the corpus, adds the unexamined suspects to it, and saves the last checkpoint."""
        for fuzzer, triage in self._triage_loops.items():
            self._writer.later(fuzzer.corpus.prune)
            for case in triage.unexamined:
                self._writer.later(partial(self._workdir.add_to_corpus, fuzzer.name, case.dumps()))
        self._writer.write()
        self._checkpoint(last=True)

    def _make_fuzzer(self, target: TargetInfo) -> TargetFuzzer:
        self.progress.warnings += (
            f"{target.name}: {name} is only ever {dim.low} or {dim.high};"
            f" a range is written ({dim.low}, {dim.high})"
            for name, dim in target.domain.dims.items()
            if dim.looks_like_a_range
        )
        corpus = Corpus(target, self._settings, self._workdir, self._writer)
        self.progress.warnings += corpus.complaints
        log = self._workdir.log(target.name, "replay")
        return TargetFuzzer(target, self._settings, corpus, log)

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        def reporting() -> None:
            try:
                work()
            except Exception as error:
                self._errors.insert(0, error)
                self.interrupt()

        thread = threading.Thread(target=reporting, daemon=True)
        thread.start()
        return thread
