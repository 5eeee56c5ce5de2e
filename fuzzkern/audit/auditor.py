"""One audit: a plan, the fixed cases, KernelBench's check, and a search for the time left."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from threading import Event
from types import SimpleNamespace
from typing import cast

from fuzzkern.audit import cases, preparation
from fuzzkern.audit.confirmation import Confirmer
from fuzzkern.audit.files import Files, Pair
from fuzzkern.audit.pair_executor import NoVerdict, PairExecutor
from fuzzkern.audit.result import TOLERANCES, WIDE_TOLERANCE, Result
from fuzzkern.audit.scopes import Scopes
from fuzzkern.audit.suite import Suite
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.campaign.kept_cases import KeptCases
from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.errors import HarnessError, InternalError
from fuzzkern.model.clock import Phase
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.status import FAILING
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.report.documents import finding_json
from fuzzkern.store.database import Database, Statistics
from fuzzkern.store.workdir import Workdir, slug
from fuzzkern.workers.catalogue import TargetInfo, describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.settings import Limits, Settings

_CORE_BUDGETS, _LEAST_CORE_SECONDS = 3, 20.0
"""The core cases may overrun the budget, up to so many times it."""
_COMPILED_CASES_SECONDS = 5.0
"""The core cases get this even if the first compile took all their time: most need no other."""
_BUDGETS_FOR_A_PASS = 2
"""The further fixed cases may take this many time budgets, while nothing has been found."""
_LAST_RESORT_SECONDS = 180.0
"""A pair that has not finished this long after the core cases' deadline is given up."""
_LEAST_SEARCH_SECONDS = {"cpu": 1.0, "cuda": 6.0}
"""A shorter search would be over before its workers had started."""


@dataclass(frozen=True)
class Options:
    seconds: float = 8.0
    shrink_seconds: float = 0.0
    """On top of `seconds`."""
    seed: int = 0
    limits: Limits = field(default_factory=Limits)


def ignored_findings(database: Database, target: str) -> list[str]:
    return [finding.id for finding in database.findings(target) if finding.status == "ignored"]


def _is_candidates_fault(death: Death) -> bool:
    return death.phase == Phase.KERNEL and death.how != "memory" and not death.came_from_outside


class Audit:
    def __init__(
        self, pair: Pair, start: TargetInfo, options: Options, workdir: Workdir, stop: Event
    ) -> None:
        """`start` is what `preloaded` gives. The caller holds the workdir's lock."""
        self._start, self._options, self._workdir, self._stop = start, options, workdir, stop
        self._files = files = Files.of(pair, workdir)
        self._started = self._budget_from = time.monotonic()
        self._result = Result(pair.label, target=files.name)
        self._result.reference, self._result.candidate = str(files.reference), str(files.candidate)
        self._deadline = math.inf
        at_once = cast(StoreWriter, SimpleNamespace(later=lambda write: write()))
        self._kept = KeptCases(replace(start, name=files.name), workdir, at_once)
        self._searcher, self._checker = self._executor("search0"), self._executor("replay")

    def run(self) -> Result:
        """Audits the pair. What goes wrong with it, or with fuzzkern, is told in the result."""
        result = self._result
        with contextlib.closing(self._workdir.database(create=True)) as self._database:
            try:
                self._audit()
            except HarnessError as error:
                result.verdict, result.reason = "broken", str(error)
            except InternalError as error:
                self._note_failure(error)
            except (NoVerdict, Death) as reason:
                result.reason = str(reason)
            except MachineTrouble as trouble:
                result.reason = f"the machine is at fault: {trouble}"
            except OutOfTime:
                result.reason = "time ran out"
            finally:
                self._deadline = 0
                self._searcher.close()
                self._checker.close()
            ignored = ignored_findings(self._database, self._files.name)
        result.notes += [f"ignored findings: {', '.join(ignored)}"] * bool(ignored)
        if result.findings:
            result.notes += filter(None, [result.reason])
            result.verdict, result.reason = "fail", ""
        result.seconds = round(time.monotonic() - self._started, 2)
        return result

    def _audit(self) -> None:
        searcher, options, result = self._searcher, self._options, self._result
        suite = self._prepare()
        plan, domain = searcher.plan, searcher.domain
        if (first := suite.begin()).outcome == "invalid":
            raise NoVerdict(first.note)
        self._done("first case")
        suite.try_declared()
        suite.choose_base_size()
        result.declared |= {"tried": not suite.untried, "reason": suite.untried}
        result.reduced = dict(suite.base.dims)
        if (first := suite.first).outcome == "rejected" and not suite.suspects:
            why = first.note.removeprefix("the kernel refused: ")
            raise NoVerdict(f"the declared size was not tried, and smaller ones are refused: {why}")
        if suite.launches_nothing():
            where = " on this device" if self._start.zygote.device == "cpu" else ""
            result.notes.append(f"the candidate launches no custom kernel{where}")
        self._done("declared size")
        self._check_loosely(suite)
        self._done("loose check")
        deadline = max(self._core_deadline, time.monotonic() + _COMPILED_CASES_SECONDS)
        suite.run_all(cases.core(plan, domain, suite.base), deadline)
        if suite.skipped:
            result.notes.append(f"{suite.skipped} of the core cases were not run")
        self._done("core cases")
        confirmer = Confirmer(self._checker, self._files, self._environment, self._database)
        for stored in self._database.findings(self._files.name):
            confirmer.recheck(stored)
        scopes = Scopes(suite)
        self._confirm(suite, confirmer, scopes)
        further = cases.further(plan, domain, suite.base, first.config_count)
        budgets = 1 if confirmer.findings else _BUDGETS_FOR_A_PASS
        suite.run_all(further, self._budget_from + budgets * options.seconds)
        self._confirm(suite, confirmer, scopes)
        self._done("fixed cases")
        self._record(suite, confirmer)
        self._checker.close()
        self._search(suite, confirmer, scopes)
        self._require_evidence(suite)
        result.verdict = "pass"

    def _require_evidence(self, suite: Suite) -> None:
        """Raises NoVerdict unless the absence of a finding would mean something."""
        counts, first, notes = Counter(self._result.cases), suite.first, self._result.notes
        if not counts["judged"]:
            raise NoVerdict(f"no case could be judged: {first.note}")
        unjudged = {name: counts[name] for name in ("undecidable", "unsettled", "invalid")}
        if counts["judged"] <= sum(unjudged.values()):
            commonest = max(unjudged, key=unjudged.__getitem__)
            raise NoVerdict(f"most cases were {commonest}: {suite.commonest_doubt}")
        if first.outcome == "unsettled":
            raise NoVerdict(f"ordinary values looked wrong, and have no budget: {first.note}")
        if counts["unsettled"]:
            notes.append(f"{counts['unsettled']} cases looked wrong, and have no budget")
        if counts["unexamined"] and not self._result.findings:
            raise NoVerdict(f"time ran out for {counts['unexamined']} suspects of the search")
        kept = f"see {self._workdir.path / 'suspects' / slug(self._files.name)}"
        if counts["unconfirmed"] > 1:
            raise NoVerdict(f"{counts['unconfirmed']} suspects did not fail again; {kept}")
        if counts["unconfirmed"]:
            notes.append(f"1 suspect did not fail again; {kept}")

    def _note_failure(self, error: InternalError) -> None:
        self._result.reason = str(error)
        case = json.loads(error.case) if error.case else None
        self._result.internal_error = {"detail": error.detail, "case": case}
        self._kept.update((), [error])

    def _prepare(self) -> Suite:
        """Infers the plan, loads the candidate, matches its parameters, and writes the harness."""
        searcher, files, limits = self._searcher, self._files, self._options.limits
        self._deadline = self._core_deadline + _LAST_RESORT_SECONDS
        plan, self._loose_bytes = preparation.survey(searcher, files, limits.memory)
        self._result.declared = {"dims": plan.declared, "dtype": plan.dtypes[0], "tried": False}
        self._done("survey")
        self._deadline, began = math.inf, time.monotonic()
        plan = preparation.load(searcher, files, plan)
        self._budget_from += time.monotonic() - began  # An extension takes minutes to build.
        self._deadline = self._core_deadline + _LAST_RESORT_SECONDS
        on_cpu = self._start.zygote.device == "cpu"
        interpreted = on_cpu and b"triton" in files.candidate.read_bytes()
        preparation.adopt_match(searcher, plan, interpreted, self._result.notes)
        files.write_harness(searcher.plan)
        start = self._start.environment  # Its commit and contract are the placeholder target's.
        machine = {k: v for k, v in start.items() if k not in ("commit", "contract")}
        code = searcher.ask("provenance")
        self._environment = machine | code | limits.recorded()
        self._done("matching")
        self._checker.adopt(searcher.plan, searcher.domain)
        return Suite(searcher, self._options.seconds, self._checker.warm_up)

    def _check_loosely(self, suite: Suite) -> None:
        """Runs KernelBench's check, at the declared size if that fits without the oracle's
        copies."""
        plan, on_gpu = self._searcher.plan, self._start.zygote.device != "cpu"
        declared = suite.verdicts.get(suite.ordinary(plan.declared).dumps())
        quick = declared and not suite.untried and declared.cost < suite.cost_limit / 2
        fits = self._loose_bytes <= self._options.limits.memory
        dims = plan.declared if fits and (on_gpu or quick) else suite.base.dims
        tolerance = TOLERANCES.get(plan.dtypes[0], WIDE_TOLERANCE)
        answer = {"gap": None, "why": "it hangs, crashes or exits"}
        try:
            if plan.importable and not suite.is_halted:
                answer = self._searcher.ask("loose", dims=dims)
        except (Death, NoVerdict) as reason:
            if isinstance(reason, Death) and _is_candidates_fault(reason):
                answer["why"] = str(reason)
            else:
                self._searcher.close()  # The reference may have faulted the device.
                self._result.notes.append(f"KernelBench's check could not run: {reason}")
                return
        if answer.get("lost"):
            self._searcher.close()
        gap = math.inf if answer["gap"] is None else float(answer["gap"])
        self._result.loose = {
            "passed": gap <= tolerance,
            "passed_wide": gap <= WIDE_TOLERANCE,
            "tolerance": tolerance,
            "needed": answer["gap"],
            "reason": answer["why"],
            "dims": dims,
        }

    def _confirm(self, suite: Suite, confirmer: Confirmer, scopes: Scopes) -> None:
        """Confirms the suspects, the task's own first: a plain bug absorbs all that follow it."""
        suspects = sorted(suite.suspects, key=scopes.rank)
        suite.suspects.clear()
        patience = self._core_seconds if confirmer.findings else math.inf
        usual, self._deadline = self._deadline, min(self._deadline, time.monotonic() + patience)
        try:
            for suspect in suspects:
                finding = confirmer.take(suspect, within_tf32=suspect is suite.imprecise)
                if finding and suspect is suite.imprecise and finding.kind != "exception":
                    confirmer.allow_tf32(finding)
        except OutOfTime:
            if not confirmer.findings:
                raise
            self._result.notes.append("time ran out before every suspect was confirmed")
        finally:
            self._deadline = usual
            self._kept.update(confirmer.triager.unexplained, ())
            self._report(scopes)

    def _record(self, suite: Suite, confirmer: Confirmer) -> None:
        counts, result = suite.counts, self._result
        counts["unconfirmed"] = confirmer.triager.unconfirmed
        names = ("cases", *OUTCOMES, "unconfirmed", "unexamined", "torch_errs_too", "sound_outside")
        result.cases = {name: counts[name] for name in names}
        result.refusals = list(suite.refusals)
        run = self._database.start_run(self._options.seed, asdict(self._options))
        source, seconds = str(self._files.source), time.monotonic() - self._started
        statistics = Statistics(self._files.name, source, self._environment, {}, seconds, counts)
        self._database.save_statistics(run, statistics)
        self._database.end_run(run)

    def _search(self, suite: Suite, confirmer: Confirmer, scopes: Scopes) -> None:
        """Fuzzes the generated harness as `run` does, which also shrinks the findings so far."""
        options, zygote = self._options, self._start.zygote
        left = self._budget_from + options.seconds - time.monotonic()
        shrinks = options.shrink_seconds and any(not f.minimised for f in confirmer.findings)
        worthwhile = left > _LEAST_SEARCH_SECONDS[zygote.device.partition(":")[0]]
        if suite.is_halted or not (worthwhile or shrinks):
            return
        (target,) = describe(zygote, self._files.source, check=False)
        settings = Settings(
            seed=options.seed,
            seconds=max(self._budget_from + options.seconds - time.monotonic(), 1e-3),
            grace=options.shrink_seconds,
            limits=options.limits,
            large_cases=False,  # The audit has sizes of its own.
        )
        campaign = Campaign([target], settings, self._workdir)
        try:
            campaign.run(lambda _: campaign.interrupt(0) if self._stop.is_set() else None)
        finally:  # What it found before a failure still counts.
            progress = campaign.progress
            for name in self._result.cases:
                self._result.cases[name] += sum(done.counts[name] for done in progress.targets)
            self._deadline = time.monotonic() + _LAST_RESORT_SECONDS
            self._report(scopes)
        if progress.trouble:
            raise MachineTrouble(progress.trouble)
        self._done("search")

    def _report(self, scopes: Scopes) -> None:
        stored = self._database.findings(self._files.name, hidden=True)
        scopes.note_merges(stored)
        failing = [f for f in stored if f.status in FAILING]
        self._result.findings = [finding_json(f) | {"scope": "generalise"} for f in failing]
        for document, finding in zip(self._result.findings, failing, strict=True):
            document["scope"] = scopes.of(finding)

    def _executor(self, role: str) -> PairExecutor:
        log = self._workdir.log(self._files.name, role)
        executor = PairExecutor(self._start, self._options.limits, log, self._files)
        executor.deadline = lambda: 0 if self._stop.is_set() else self._deadline
        return executor

    @property
    def _core_seconds(self) -> float:
        return max(_CORE_BUDGETS * self._options.seconds, _LEAST_CORE_SECONDS)

    @property
    def _core_deadline(self) -> float:
        return self._budget_from + self._core_seconds

    def _done(self, stage: str) -> None:
        self._result.stages[stage] = round(time.monotonic() - self._started, 2)
