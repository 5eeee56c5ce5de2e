"""Shares each target's baseline, and then its mutants, among worker processes."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import tempfile
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from fuzzkern.campaign.corpus import needs_large_worker
from fuzzkern.errors import InternalError
from fuzzkern.fuzzer.mutate import Context
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.opening import opening
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.kernel_source import KernelSource
from fuzzkern.store.workdir import Workdir
from fuzzkern.strength.coverage import UNPROBED
from fuzzkern.strength.known import Known, batches
from fuzzkern.strength.mutants import Mutant, all_mutants, callers, shuffled
from fuzzkern.strength.results import Outcome, Plan, Strength, Trial
from fuzzkern.strength.sharpest import sharpest
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import WorkerLauncher

_ENOUGH_WITHOUT_KERNELS = 200
"""Cases that passed, after which a target that has shown no Triton kernel is taken to have none."""
_MOST_DEATHS = 3
"""Of workers, in one mutant's search, that the mutant cannot be blamed for."""
_COST_MARGIN = 16
"""A mutant may loop for ever so long. This many times the costliest known case is enough."""
Task = Callable[[WorkerExecutor], None]
Watcher = Callable[[Strength, Mutant, Trial], None]


def first_cases(
    target: TargetInfo, workdir: Workdir | None, warn: Callable[[str], object]
) -> list[str]:
    """The cases that `run` would start with, as JSON. The workdir's corpus is only read."""
    stored, complaints = workdir.corpus(target.name, target.domain) if workdir else ([], [])
    for complaint in complaints:
        warn(complaint)
    domain = target.domain
    common = nominal_case(domain), *opening(Context(domain, random.Random(0)))
    cases = *common, *seed_cases(target.source, domain, warn), *stored
    return [*dict.fromkeys(case.dumps() for case in cases if not needs_large_worker(case, domain))]


class Supervisor:
    def __init__(
        self,
        targets: Sequence[TargetInfo],
        launchers: Sequence[WorkerLauncher],
        plan: Plan,
        starts: Mapping[str, Sequence[str]],
        watch: Watcher = lambda *_: None,
    ) -> None:
        """`starts` has each target's first cases, as JSON. `watch` is told of each trial's end."""
        self._launchers, self._plan, self._changed = launchers, plan, threading.Condition()
        self._scratch = tempfile.TemporaryDirectory(prefix="fuzzkern-", ignore_cleanup_errors=True)
        shares = max(plan.workers // len(targets), 1)
        self._targets = [
            _Target(target, plan, starts[target.name], shares, self._scratch.name, watch)
            for target in targets
        ]
        self._workers: Counter[_Target] = Counter()
        self._busy, self._deadline = 0, math.inf
        self.results = [target.strength for target in self._targets]

    def run(self, tick: Callable[[], object] = lambda: None) -> list[Strength]:
        """Calls `tick` often. After `stop`, or an exception, `results` has what was finished."""
        with self._scratch, ThreadPoolExecutor(self._plan.workers) as pool:
            try:
                threads = [pool.submit(self._work, n) for n in range(self._plan.workers)]
                while wait(threads, timeout=0.25).not_done:
                    tick()
                for done in threads:
                    done.result()
            finally:
                self.stop()
        return self.results

    def stop(self) -> None:
        self._deadline = 0

    def _work(self, number: int) -> None:
        launcher = self._launchers[number % len(self._launchers)]
        current: _Target | None = None
        with contextlib.ExitStack() as held, contextlib.suppress(OutOfTime):
            while job := self._next(current):
                target, task = job
                try:
                    if target is not current:
                        held.close()
                        current, executor = target, self._executor(target.info, launcher)
                        held.callback(executor.close)
                    task(executor)
                except BaseException:
                    self.stop()
                    raise
                finally:
                    with self._changed:
                        self._busy -= 1
                        self._changed.notify_all()

    def _executor(self, target: TargetInfo, launcher: WorkerLauncher) -> WorkerExecutor:
        if launcher.device != target.zygote.device:
            target = replace(target, zygote=launcher)
        executor = WorkerExecutor(target, self._plan.limits, None)
        executor.deadline = lambda: self._deadline
        return executor

    def _next(self, current: _Target | None) -> tuple[_Target, Task] | None:
        """A task of the same target if there is one, since its worker is warm."""
        with self._changed:
            while self._deadline:
                if ready := [target for target in self._targets if target.tasks]:
                    least_served = min(ready, key=lambda t: (self._workers[t], -len(t.tasks)))
                    target = current if current and current.tasks else least_served
                    self._workers.update([target])
                    self._workers.subtract([current] if current else [])
                    self._busy += 1
                    return target, target.tasks.popleft()
                if not self._busy:
                    break
                self._changed.wait(0.1)
        return None


class _Target:
    """One target's tasks: the shares of its baseline and, once those are done, its mutants."""

    def __init__(
        self,
        info: TargetInfo,
        plan: Plan,
        starts: Sequence[str],
        shares: int,
        scratch: str,
        watch: Watcher,
    ) -> None:
        self.info, self.strength = info, Strength(info.name)
        self._plan, self._scratch, self._watch = plan, scratch, watch
        self._is_compiled = info.zygote.device != "cpu"
        self._known = self.strength.known
        self._sources: dict[str, KernelSource] = {}
        self._learned: dict[str, Any] = {}
        self._note, self._lock = "", threading.Lock()
        self._shares = self._shares_left = shares
        self.tasks: deque[Task] = deque(
            partial(self._explore, share, [*starts[share::shares]]) for share in range(shares)
        )

    def _seed(self, *parts: object) -> int:
        return zlib.crc32(repr((self._plan.seed, self.info.name, *parts)).encode())

    def _explore(self, share: int, starts: list[str], executor: WorkerExecutor) -> None:
        left, deaths = self._plan.baseline.times(1, self._shares), 0
        while not (left.is_spent or self._lacks_kernels):
            began, seed = time.monotonic(), self._seed("baseline", share, deaths)
            try:
                job = "fuzzkern.strength.baseline:explore"
                news = executor.job(job, seed=seed, starts=starts, left=asdict(left))
            except Death as death:
                news = self._news_of(death, starts) | {"seconds": time.monotonic() - began}
            self._merge(news)
            left, starts = (
                left.less(news["seconds"], news["cases"], news["compiles"]),
                news["starts"],
            )
            if news["lost"]:
                executor.close()
                deaths += 1
        with self._lock:
            self._shares_left -= 1
            if not self._shares_left:
                self._plant()

    @property
    def _lacks_kernels(self) -> bool:
        return not self._sources and self.strength.baseline_passed >= _ENOUGH_WITHOUT_KERNELS

    def _news_of(self, death: Death, starts: list[str]) -> dict[str, Any]:
        if not death.case:
            raise InternalError(str(death))
        text = death.case.decode()
        verdict = death.verdict(Case.loads(text), self.info.domain)
        return {
            **{"cases": 1, "passed": 0, "lost": True, "known": [], "sources": []},
            **{"learned": {}, "compiles": 0},
            "failing": [f"{v.gate}:{v.kind}" for v in verdict.violations],
            "starts": [start for start in starts if start != text],
            "note": verdict.note or str(death),
        }

    def _merge(self, news: Mapping[str, Any]) -> None:
        with self._lock:
            self.strength.baseline_cases += news["cases"]
            self.strength.baseline_passed += news["passed"]
            self.strength.failing.update(news["failing"])
            self._known += (Known(**known) for known in news["known"])
            self._note = news.get("note") or self._note
            self._learned = max(
                self._learned, news["learned"], key=lambda x: len(x.get("history", ()))
            )
            for source in (KernelSource(**source) for source in news["sources"]):
                pointers = self._sources.get(source.key, source).pointers
                self._sources[source.key] = replace(
                    source, pointers={**source.pointers, **pointers}
                )

    def _plant(self) -> None:
        """Picks the mutants, and queues them. Those on lines that no case has run go last."""
        strength, plan = self.strength, self._plan
        if not strength.baseline_passed:
            broken = ", ".join(sorted(strength.failing))
            why = f"its unchanged kernel breaks {broken}" if broken else self._note
            strength.problem = f"none of {strength.baseline_cases} cases passed: {why}"
        elif not self._sources:
            strength.has_kernels = False
            strength.problem = "it has no Triton kernel: its code names none, and launched none"
        elif not any(known.builds for known in self._known):
            strength.problem = f"none of {strength.baseline_cases} cases launched a Triton kernel"
        if strength.problem:
            return
        waived = any(key.startswith("MEM-01") for key in self.info.waive)
        mutants = all_mutants(self._sources.values(), strays_are_waived=waived)
        safe = {m.edit for m in mutants if not (self._is_compiled and m.is_hazardous)}
        strength.possible, strength.hazardous = len(safe), len(mutants) - len(safe)
        order = shuffled(mutants, self._seed("mutants"))
        wanted = (m for m in order if m.edit in safe and plan.wants(self.info.name, m))
        chosen = [*itertools.islice(wanted, plan.mutants)]
        strength.chosen = len(chosen)
        if not chosen:
            strength.problem = "its Triton kernels have no place for a fault"
            strength.problem += " that is safe on a GPU; use --device cpu" * bool(
                mutants and not safe
            )
        chosen.sort(key=lambda mutant: not self._reaching(mutant))
        self.tasks += [partial(self._test, mutant) for mutant in chosen]

    def _reaching(self, mutant: Mutant) -> list[Known]:
        return [known for known in self._known[:] if mutant.is_run_by(known.features)]

    def _test(self, mutant: Mutant, executor: WorkerExecutor) -> None:
        reaching = self._reaching(mutant)
        with self._lock:
            self.strength.started += 1
        trial = self._fuzz(mutant, reaching, executor) if reaching else Trial(Outcome.UNREACHED)
        with self._lock:
            self.strength.trials.append((mutant, trial))
            self._watch(self.strength, mutant, trial)

    def _fuzz(self, mutant: Mutant, reaching: list[Known], executor: WorkerExecutor) -> Trial:
        made = sharpest(mutant, self._known[:], self.info.domain)
        known = batches(reaching, callers(mutant.function, self._sources), self._is_compiled)
        ordered = [*made[:2], *known[:1], *made[2:], *known[1:]]
        began = time.monotonic()
        avoid: list[str] = []
        for _ in range(_MOST_DEATHS):
            try:
                answer = executor.job(
                    "fuzzkern.strength.trial:try_mutant",
                    source=asdict(mutant.function),
                    edit=asdict(mutant.edit),
                    scratch=self._scratch,
                    budget=asdict(self._plan.each),
                    evidence=[*sorted(mutant.evidence), UNPROBED],
                    needs_probes=mutant.needs_probes,
                    batches=ordered,
                    cost_limit=_COST_MARGIN * max(case.cost for case in self._known[:]),
                    needs_far=mutant.fault == "index narrowed",
                    avoid=avoid,
                    failing=sorted(self.strength.failing),
                    seed=self._seed(mutant.name),
                    learned=self._learned,
                )
            except Death as death:
                trial = replace(self._after(death), seconds=round(time.monotonic() - began, 3))
            else:
                trial = Trial(**answer["trial"] | {"outcome": Outcome(answer["trial"]["outcome"])})
                self._known += [Known(**known) for known in answer["known"]]
                if not answer["lost"]:
                    return trial
                executor.close()
            if trial.outcome is Outcome.UNCOMPILABLE or not trial.case:
                return trial
            if trial.outcome is Outcome.KILLED and self._passes(trial.case, executor):
                return trial
            avoid.append(trial.case)
        return Trial(Outcome.UNJUDGED, f"{_MOST_DEATHS} workers ended: {trial.detail}")

    def _after(self, death: Death) -> Trial:
        """What the death says of the mutant, if the unchanged kernels pass the same case."""
        if death.how == "failed" or not death.case:
            self.strength.errors.append(
                InternalError(death.detail or str(death), death.case.decode())
            )
            return Trial(Outcome.UNJUDGED, "fuzzkern itself failed")
        case = death.case.decode()
        if death.phase in (Phase.COMPILING, Phase.PROBING) and death.how != "memory":
            return Trial(Outcome.UNCOMPILABLE, f"in the compiler, {death}")
        verdict = death.verdict(Case.loads(case), self.info.domain)
        if not verdict.violations or death.how == "memory":
            return Trial(Outcome.UNJUDGED, verdict.note or str(death), case=case)
        first = verdict.violations[0]
        return Trial(Outcome.KILLED, first.message, f"{first.gate}:{first.kind}", case, cases=1)

    def _passes(self, case: str, executor: WorkerExecutor) -> bool:
        with contextlib.suppress(Death):
            if executor.job("fuzzkern.strength.trial:passes", case=case):
                return True
        executor.close()
        return False
