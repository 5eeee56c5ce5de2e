"""A run: search and triage in threads, and this one as the only writer to the workdir."""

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
from fuzzkern.campaign.progress import Progress
from fuzzkern.campaign.scheduler import TargetScheduler
from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.campaign.target_fuzzer import Post, TargetFuzzer
from fuzzkern.campaign.triage_loop import Deadlines, Records, TriageLoop
from fuzzkern.errors import UsageError
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.cache import remove_oldest, trim_cache
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.executor import Seats
from fuzzkern.workers.launcher import MachineTrouble, WorkerLauncher
from fuzzkern.workers.processes import Interrupted
from fuzzkern.workers.settings import Settings

_INTERRUPT_GRACE_SECONDS = 3.0
_STRAGGLER_SECONDS = 3.0
"""Past the last deadline, for a thread whose worker is stuck in the driver."""
_SAVE_EVERY_SECONDS = 1.0
_TIDY_EVERY_SECONDS = 10.0
_TROUBLE_SECONDS = (10.0, 600.0)
"""How long a run waits when no device is well: a tenth of its length, within these bounds."""
_FEWEST_SEATS = 4


class Campaign:
    def __init__(
        self,
        targets: Sequence[TargetInfo],
        settings: Settings,
        workdir: Workdir,
        homes: Sequence[WorkerLauncher] = (),
    ) -> None:
        """The caller holds the workdir's lock. `homes` are further devices to use."""
        self._settings, self._workdir = settings, workdir
        self.progress = Progress()
        self.progress.warnings += {t.environment.get("engine_note", "") for t in targets} - {""}
        self._scribe = scribe = StoreWriter(workdir, (own.name for own in targets), self.progress)
        by_name = {home.name: home for home in (targets[0].zygote, *homes)}
        self._sites = [ManagedDevice(home) for home in by_name.values()]
        self._deadlines, self._stopped = Deadlines(each=settings.shrink_seconds), False
        self._errors: list[Exception] = []
        self._hunts = [self._hunt(target) for target in targets]
        self._rota = TargetScheduler(self._hunts, settings, served=scribe.database.worker_seconds())
        ids, seats = scribe.database.ids(), Seats(max(settings.workers, _FEWEST_SEATS))
        evidenced = None if settings.battery else scribe.database.evidenced()
        records = Records(scribe.save, scribe.save_evidence, self.progress.warn, ids, evidenced)
        self._clerks = [
            TriageLoop(hunt.replayer(hunt.target, seats), self._sites, self._deadlines, records)
            for hunt in self._hunts
        ]
        self._kept = [KeptCases(target, workdir, scribe) for target in targets]
        for hunt, clerk in zip(self._hunts, self._clerks, strict=True):
            clerk.on_error = hunt.caveats.add_error
        self._troubles = dict.fromkeys(by_name, "")
        self._started = self._well_at = time.monotonic()

    def interrupt(self, grace: float = _INTERRUPT_GRACE_SECONDS) -> None:
        """Safe in a signal handler."""
        self._scribe.may_wait = False
        self._wind_down(grace, grace)

    def run(self, watch: Callable[[Progress], None] = lambda _: None) -> Progress:
        """A harness that breaks on the way ends only its own search, and is raised at the end.
        So is an InternalError, though the search goes on after the first few."""
        threads: list[threading.Thread] = []
        try:
            self._scribe.begin(self._settings)
            searchers = self._start(threads)
            saved = 0.0
            while any(thread.is_alive() for thread in threads) and not self._is_overdue():
                self._scribe.write(patience=0.1)
                self._apply_limits(searching=any(thread.is_alive() for thread in searchers))
                self._watch_sites()
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    saved = time.monotonic()
                    self._checkpoint()
                watch(self.progress)
            self._finish()
            self._scribe.finish(partial(watch, self.progress))
            watch(self.progress)
        finally:
            self._wind_down(0, 0)
            for thread in threads:
                thread.join(self._deadlines.confirming + _STRAGGLER_SECONDS - time.monotonic())
            self._scribe.database.close()
        own_failures = (error for hunt in self._hunts for error in hunt.caveats.errors)
        if error := self._scribe.failure or next(iter((*own_failures, *self._errors)), None):
            raise error
        return self.progress

    def _start(self, threads: list[threading.Thread]) -> list[threading.Thread]:
        """Adds every thread to `threads`, and returns those that search."""
        settings, sites = self._settings, self._sites[: self._settings.workers]
        cold = [ColdCases() for _ in sites]
        for slot in range(settings.workers):
            at = slot % len(sites)
            threads.append(self._thread(partial(self._search, slot, sites[at], cold[at])))
        searchers = list(threads)
        for own in cold * settings.compilers:
            threads.append(self._thread(partial(own.work, self._is_search_over)))
        for hunt, clerk in zip(self._hunts, self._clerks, strict=True):
            threads.append(self._thread(partial(self._triage, hunt, clerk)))
        threads.append(self._thread(self._tidy))
        return searchers

    def _search(self, slot: int, site: ManagedDevice, cold: ColdCases) -> None:
        while not self._stopped and any(hunt.has_work for hunt in self._hunts):
            if not site.is_usable(self._is_search_over):
                time.sleep(0.1)
                continue
            if (hunt := self._rota.take(site.refused)) is None:
                return
            try:
                self._take_turn(hunt, site, cold, slot)
            except MachineTrouble as trouble:
                site.report(trouble)
            except Interrupted:
                pass
            finally:
                self._rota.leave(hunt)

    def _take_turn(
        self, hunt: TargetFuzzer, site: ManagedDevice, cold: ColdCases, slot: int
    ) -> None:
        ends, leaving = time.monotonic() + self._rota.turn, False

        def is_over() -> bool:
            nonlocal ends, leaving
            if not leaving and time.monotonic() > ends:
                ends += self._rota.turn
                leaving = not self._rota.may_stay(hunt, site.refused)
            return leaving or self._stopped or hunt.is_retired or bool(site.trouble)

        if (placed := site.place(hunt.target, self._is_search_over)) is None:
            self.progress.warn(f"{site.name} leaves out {hunt.name}: {site.refused[hunt.name]}")
            return
        post = Post(placed, cold, self._workdir.log(hunt.name, f"search{slot}"), is_over)
        try:
            while not is_over() and (quota := hunt.claim()):
                if hunt.shift(quota, post):
                    site.require_health(self._is_search_over)
        except UsageError as error:
            site.require_health(self._is_search_over)
            self._retire(hunt, error)

    def _triage(self, hunt: TargetFuzzer, clerk: TriageLoop) -> None:
        own = (f for f in self._scribe.stored.values() if f.target == hunt.name)
        try:
            clerk.work([f for f in own if f.status != "duplicate"], hunt.suspects)
        except UsageError as error:
            self._retire(hunt, error)

    def _retire(self, hunt: TargetFuzzer, error: UsageError) -> None:
        hunt.is_retired = True
        self._errors.append(error)
        if not all(own.is_retired for own in self._hunts):
            self.progress.warn(f"the run goes on without {hunt.name}: {error}")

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
        if settings.max_findings and self._rediscovered() >= settings.max_findings:
            self._wind_down(0, 0)
        elif self._scribe.failure:
            self.interrupt()
        elif progress.seconds > (settings.seconds or math.inf):
            # A hang that was met just before the end still needs one timeout to confirm.
            timeout = max(hunt.limits.timeout for hunt in self._hunts)
            self._wind_down(settings.grace, settings.grace + timeout)

    def _watch_sites(self) -> None:
        for site in self._sites:
            if bool(site.trouble) != bool(self._troubles[site.name]):
                news = f"is out of use: {site.trouble}" if site.trouble else "is back in use"
                self.progress.warnings.append(f"{site.name} {news}")
            self._troubles[site.name] = site.trouble
        in_use = list(self._troubles.items())[: self._settings.workers]
        if not all(trouble for _, trouble in in_use):
            self._well_at, self.progress.trouble = time.monotonic(), ""
            return
        self.progress.trouble = "; ".join(f"{name}: {trouble}" for name, trouble in in_use)
        least, most = _TROUBLE_SECONDS
        length = self._settings.seconds or (0 if self._settings.cases else math.inf)
        if time.monotonic() - self._well_at > min(max(length / 10, least), most):
            self._wind_down(0, 0)

    def _rediscovered(self) -> int:
        """Findings that this run's search has hit, leaving out any that is still being shrunk."""
        shrinking, stored = {clerk.shrinking for clerk in self._clerks}, self._scribe.stored
        return sum(
            own.id not in shrinking and own.hits > getattr(stored.get(own.id), "hits", 0)
            for own in self.progress.findings.values()
        )

    def _wind_down(self, shrinking: float, confirming: float) -> None:
        now, deadlines = time.monotonic(), self._deadlines
        deadlines.shrinking = min(deadlines.shrinking, now + shrinking)
        deadlines.confirming = min(deadlines.confirming, now + confirming)
        self._stopped = True

    def _checkpoint(self, last: bool = False) -> None:
        targets = [hunt.statistics() for hunt in self._hunts]
        failing = Counter(finding.target for finding in self.progress.findings.values())
        for statistics, hunt, clerk, kept in zip(
            targets, self._hunts, self._clerks, self._kept, strict=True
        ):
            kept.update(clerk.desk.unexplained, hunt.caveats.errors)
            statistics.notes = {**statistics.notes, **kept.notes}
            statistics.counts += Counter(
                unconfirmed=clerk.desk.unconfirmed,
                cleared=clerk.desk.cleared,
                unexamined=len(clerk.unexamined),
                unchecked=len(clerk.unchecked) * last,
                errors=len(hunt.caveats.errors),
                failing=failing[hunt.name],
            )
        if last:
            self._scribe.write()
        self._scribe.checkpoint(targets, last)

    def _finish(self) -> None:
        """Suspects that triage had no time for go into the corpus, so the next run starts there."""
        for hunt, clerk in zip(self._hunts, self._clerks, strict=True):
            self._scribe.later(hunt.corpus.prune)
            for case in clerk.unexamined:
                self._scribe.later(partial(self._workdir.add_to_corpus, hunt.name, case.dumps()))
        self._scribe.write()
        self._checkpoint(last=True)

    def _hunt(self, target: TargetInfo) -> TargetFuzzer:
        self.progress.warnings += (
            f"{target.name}: {name} is only ever {dim.low} or {dim.high};"
            f" a range is written ({dim.low}, {dim.high})"
            for name, dim in target.domain.dims.items()
            if dim.looks_like_a_range
        )
        corpus = Corpus(target, self._settings, self._workdir, self._scribe)
        self.progress.warnings += corpus.complaints
        return TargetFuzzer(
            target, self._settings, corpus, self._workdir.log(target.name, "replay")
        )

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
