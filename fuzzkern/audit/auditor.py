"""One audit: a plan, the fixed cases, KernelBench's check, and a search for the time left."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from threading import Event
from types import SimpleNamespace
from typing import Any, cast

from fuzzkern.audit import cases, evidence, preparation, torch_checks
from fuzzkern.audit.confirmation import Confirmer
from fuzzkern.audit.files import Files, Pair
from fuzzkern.audit.helpers import Helper
from fuzzkern.audit.pair_executor import NoVerdict, PairExecutor, TookTooLong
from fuzzkern.audit.result import SCOPES, Result
from fuzzkern.audit.scopes import Scopes
from fuzzkern.audit.suite import Suite
from fuzzkern.campaign.campaign import Campaign
from fuzzkern.campaign.kept_cases import KeptCases
from fuzzkern.campaign.store_writer import StoreWriter
from fuzzkern.errors import HarnessError, InternalError
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.severity import Severity
from fuzzkern.model.shapes import Dims
from fuzzkern.model.status import FAILING
from fuzzkern.model.verdict import OUTCOMES
from fuzzkern.report.documents import finding_json
from fuzzkern.store.database import Database, Statistics
from fuzzkern.store.workdir import Workdir, slug
from fuzzkern.synth.plan import Plan
from fuzzkern.workers.catalogue import TargetInfo, describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.settings import Limits, Settings

_LEAST_CORE_SECONDS = 300.0
"""The core cases get this long while nothing looks wrong, or `seconds` if that is more."""
_SUSPECT_SECONDS = 20.0
"""Once something does, they get this, and so do confirmations after the first."""
_LOAD_SECONDS = 1500.0
_BUDGETS_FOR_A_PASS = 2
"""The further fixed cases may take this many time budgets, while nothing has been found."""
_LAST_RESORT_SECONDS = 180.0
"""A pair that has not finished this long after the core cases' deadline is given up."""
_LEAST_SEARCH_SECONDS = {"cpu": 1.0, "cuda": 6.0}
"""A shorter search would be over before its workers had started."""
MIN_CASES = 12


@dataclass(frozen=True)
class Options:
    seconds: float = 8.0
    shrink_seconds: float = 0.0
    """On top of `seconds`."""
    seed: int = 0
    limits: Limits = field(default_factory=Limits)
    min_cases: int = MIN_CASES
    min_severity: Severity = Severity.MINOR
    stops_at_failure: bool = False
    """Whether a failure within the task ends the audit: a minor one after the core cases."""
    helpers: int = 0
    """Further workers for one pair."""


def ignored_findings(database: Database, target: str) -> list[str]:
    return [finding.id for finding in database.findings(target) if finding.status == "ignored"]


class Audit:
    def __init__(
        self, pair: Pair, start: TargetInfo, options: Options, workdir: Workdir, stop: Event
    ) -> None:
        """`start` is what `preloaded` gives. The caller holds the workdir's lock."""
        self._start, self._options, self._workdir, self._stop = start, options, workdir, stop
        self._files = files = Files.of(pair, workdir)
        self._started = self._budget_from = time.monotonic()
        self._result = Result(pair.label, target=files.name, format=pair.format)
        self._result.min_cases, self._result.min_severity = options.min_cases, options.min_severity
        self._result.reference, self._result.candidate = str(files.reference), str(files.candidate)
        self._deadline = math.inf
        at_once = cast(StoreWriter, SimpleNamespace(later=lambda write: write()))
        self._kept = KeptCases(replace(start, name=files.name), workdir, at_once)
        self._searcher, self._checker = self._executor("search0"), self._executor("replay")
        roles = (f"search{number + 1}" for number in range(options.helpers))
        self._helpers = [Helper(self._executor(role), self._searcher) for role in roles]
        self._loose: Future[dict[str, Any] | str] | None = None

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
                for helper in self._helpers:
                    helper.close()
            ignored = ignored_findings(self._database, self._files.name)
        result.notes += [f"ignored findings: {', '.join(ignored)}"] * bool(ignored)
        if result.failures(*SCOPES):
            result.notes += filter(None, [result.reason])
            result.verdict, result.shortfall, result.reason = "fail", result.reason, ""
        result.seconds = round(time.monotonic() - self._started, 2)
        return result

    def _audit(self) -> None:
        result = self._result
        suite = self._open_suite(self._prepare())
        self._begin(suite)
        largest = torch_checks.largest_dims(suite, self._loose_bytes)
        self._start_loose_check(largest, suite.is_halted)
        confirmer = Confirmer(
            self._checker, self._files, self._environment, self._database, result.notes
        )
        for stored in self._database.findings(self._files.name):
            confirmer.recheck(stored)
        scopes = Scopes(suite)
        self._run_core(suite, confirmer, scopes)
        if not self._is_decided:
            self._run_further(suite, 1 if result.failures(*SCOPES) else _BUDGETS_FOR_A_PASS)
            self._confirm(suite, confirmer, scopes)
        if suite.given_up:
            result.notes.append(f"{suite.given_up} further cases took too long to judge")
        self._done("fixed cases")
        self._record(suite, confirmer)
        self._finish_loose_check()
        for executor in (self._checker, *(helper.executor for helper in self._helpers)):
            executor.close()
        self._search(suite, confirmer, scopes)
        if result.within_task != "fail":
            self._require_evidence(suite)
            self._require_no_gross_error(suite, largest)
        result.verdict = "pass"

    @property
    def _is_decided(self) -> bool:
        return self._options.stops_at_failure and self._result.within_task == "fail"

    def _start_loose_check(self, dims: Dims, has_died: bool = False) -> None:
        """Starts KernelBench's check, once. With no helper, this waits for it."""
        if self._loose or self._result.format != "kernelbench":
            return
        check = partial(torch_checks.kernelbench_check, dims=dims, has_died=has_died)
        if self._helpers:
            self._loose = self._helpers[0].submit(check)
        else:
            self._loose = Future()
            self._loose.set_result(check(self._searcher))
            self._finish_loose_check()

    def _finish_loose_check(self) -> None:
        if self._loose and "loose check" not in self._result.stages:
            if isinstance(answer := self._loose.result(), str):
                self._result.notes.append(f"KernelBench's check could not run: {answer}")
            else:
                self._result.loose = answer
            self._done("loose check")

    def _run_core(self, suite: Suite, confirmer: Confirmer, scopes: Scopes) -> None:
        """Runs the core cases and confirms their suspects, unless a serious failure ends it."""
        searcher, result, stops = self._searcher, self._result, self._options.stops_at_failure
        hurried = time.monotonic() + max(_SUSPECT_SECONDS, self._options.seconds)

        def is_late() -> bool:
            return time.monotonic() > (hurried if suite.serious_suspects() else self._core_deadline)

        def may_stop() -> bool:
            return stops and any(suite.is_within_task(s.case) for s in suite.serious_suspects())

        values = cases.core_values(searcher, suite.base)
        suite.run_core(values, lambda: is_late() or may_stop(), alone=not suite.is_slow)
        if may_stop() or (stops and suite.imprecise):
            self._confirm(suite, confirmer, scopes)
        is_over = self._is_decided and result.severity != Severity.MINOR
        if is_over:
            result.notes.append("stopped at the first failure; with --seconds, every case is run")
        hurried = max(hurried, time.monotonic() + _SUSPECT_SECONDS)
        core = cases.core(searcher, suite.base, suite.affordable_growth)
        suite.run_core(core, lambda: is_over or is_late(), is_over)
        result.core = evidence.core_counts(suite)
        self._done("core cases")
        self._confirm(suite, confirmer, scopes)

    def _begin(self, suite: Suite) -> None:
        """Finds the size for most cases and the gradients to judge, and writes the harness."""
        searcher, result = self._searcher, self._result
        if (first := suite.first).outcome == "invalid":
            raise NoVerdict(first.note)
        suite.try_declared()
        suite.choose_base_size()
        result.declared |= {"tried": not suite.untried, "reason": suite.untried}
        result.reduced = dict(suite.base.dims)
        if (first := suite.first).outcome == "rejected" and not suite.suspects:
            why = first.note.removeprefix("the kernel refused: ")
            raise NoVerdict(f"the declared size was not tried, and smaller ones are refused: {why}")
        if first.outcome != "rejected":
            searcher.amend(replace(searcher.plan, accepted=[result.reduced]))
        preparation.adopt_gradients(suite, result.notes)
        result.launches_kernel = suite.launches_a_kernel()
        if result.launches_kernel is False:
            where = " on this device" if self._start.zygote.device == "cpu" else ""
            result.notes.append(f"the candidate launches no custom kernel{where}")
        plan = searcher.plan
        result.checked = {
            "structure": plan.structure,
            "gradients": plan.grad,
            "updated": plan.updated,
        }
        self._files.write_harness(plan)
        self._checker.adopt(plan, searcher.domain)
        start = self._start.environment  # Its commit and contract are the placeholder target's.
        machine = {k: v for k, v in start.items() if k not in ("commit", "contract")}
        self._environment = machine | searcher.ask("provenance") | self._options.limits.recorded()
        self._done("declared size")

    def _run_further(self, suite: Suite, budgets: float) -> None:
        """Runs more fixed cases while there is time, and then as many as a pass still needs."""
        options, searcher = self._options, self._searcher
        further = cases.further(searcher, suite.base, suite.first.config_count)
        suite.run_all(further, self._budget_from + budgets * options.seconds)
        for case in itertools.islice(cases.redraws(searcher, suite.base), 2 * options.min_cases):
            if suite.counts["judged"] < options.min_cases:
                suite.run_all([case], self._core_deadline)

    def _require_evidence(self, suite: Suite) -> None:
        """Raises NoVerdict unless the absence of a finding would mean something."""
        result = self._result
        counts, notes = Counter(result.cases), result.notes
        if shortfall := evidence.shortfall(suite, counts, self._options.min_cases):
            raise NoVerdict(shortfall)
        if self._searcher.plan.loops:
            notes.append("the reference loops, so EXC-01:class and EXC-01:spread are waived")
        if suite.spares_witnesses:
            notes.append("the reference is slow, so extreme values had only to be roughly right")
        if counts["unsettled"]:
            notes.append(f"{counts['unsettled']} cases looked wrong, and have no budget")
        if result.failures(*SCOPES):
            return
        if counts["unexamined"]:
            raise NoVerdict(f"time ran out for {counts['unexamined']} suspects")
        kept = f"see {self._workdir.path / 'suspects' / slug(self._files.name)}"
        executors = self._searcher, self._checker, *(helper.executor for helper in self._helpers)
        if crashes := [crash for executor in executors for crash in executor.crashes]:
            raise NoVerdict(f"the candidate crashed or hung, though not on replay: {crashes[0]}")
        if counts["unconfirmed"] > 1:
            raise NoVerdict(f"{counts['unconfirmed']} suspects did not fail again; {kept}")
        if counts["unconfirmed"]:
            notes.append(f"1 suspect did not fail again; {kept}")

    def _require_no_gross_error(self, suite: Suite, dims: Dims) -> None:
        """Raises NoVerdict if the candidate plainly fails at a size that is too large to judge."""
        loose, notes = self._result.loose, self._result.notes
        if not suite.untried or dims == suite.base.dims or (loose and loose["passed_wide"]):
            return
        try:
            failure = torch_checks.gross_failure(self._searcher, dims)
        except NoVerdict as reason:
            notes.append(f"the declared size could not be compared with torch: {reason}")
            return
        self._done("gross check")
        if failure:
            raise NoVerdict(f"it fails at the declared size, too large to judge: {failure}")

    def _note_failure(self, error: InternalError) -> None:
        self._result.reason = str(error)
        case = json.loads(error.case) if error.case else None
        self._result.internal_error = {"detail": error.detail, "case": case}
        self._kept.update((), [error])

    def _prepare(self) -> Plan:
        """Infers the plan, and loads the candidate."""
        searcher, files, limits = self._searcher, self._files, self._options.limits
        self._deadline = self._core_deadline + _LAST_RESORT_SECONDS
        plan, self._loose_bytes = preparation.survey(searcher, files, limits.memory)
        self._result.declared = {"dims": plan.declared, "dtype": plan.dtypes[0], "tried": False}
        self._done("survey")
        began = time.monotonic()
        self._deadline = began + _LOAD_SECONDS
        plan = preparation.load(searcher, files, plan)
        self._budget_from += time.monotonic() - began  # An extension takes minutes to build.
        self._deadline = self._core_deadline + _LAST_RESORT_SECONDS
        self._done("load")
        return plan

    def _open_suite(self, plan: Plan) -> Suite:
        """Runs the first case. A Triton kernel that is unrolled over a dim may take minutes to
        compile, and then gets the smallest sizes."""
        uses_triton, notes = b"triton" in self._files.candidate.read_bytes(), self._result.notes
        suite = Suite(self._searcher, self._options.seconds, self._checker.warm_up, self._helpers)
        may_shrink, earlier = uses_triton and plan.smaller != plan.reduced, len(notes)
        try:
            with self._searcher.within(suite.patience if may_shrink else math.inf):
                self._match_and_begin(suite, plan, uses_triton)
        except TookTooLong as reason:
            notes[earlier:] = [f"the sizes are tiny: at the usual reduced one {reason}"]
            self._match_and_begin(suite, replace(plan, reduced=plan.smaller), uses_triton)
        return suite

    def _match_and_begin(self, suite: Suite, plan: Plan, uses_triton: bool) -> None:
        searcher, interpreted = self._searcher, uses_triton and self._start.zygote.device == "cpu"
        preparation.adopt_match(searcher, plan, interpreted, self._result.notes)
        self._done("matching")
        self._checker.adopt(searcher.plan, searcher.domain)
        if self._helpers and torch_checks.fits_on_gpu(searcher, self._loose_bytes):
            self._start_loose_check(plan.declared)
        suite.begin()
        self._done("first case")

    def _confirm(self, suite: Suite, confirmer: Confirmer, scopes: Scopes) -> None:
        """Confirms the suspects, the task's own first: a plain bug absorbs all that follow it."""
        suspects = sorted(suite.suspects, key=scopes.rank)
        suite.suspects.clear()
        patience = max(_SUSPECT_SECONDS, 3 * self._options.seconds)
        patience = patience if self._result.failures(*SCOPES) else math.inf
        usual, self._deadline = self._deadline, min(self._deadline, time.monotonic() + patience)
        try:
            for suspect in suspects:
                finding = confirmer.take(
                    suspect, suspect is suite.imprecise, suite.executor.used_tf32
                )
                if finding and suspect is suite.imprecise and finding.kind != "exception":
                    confirmer.allow_tf32(finding)
        except OutOfTime:
            if not confirmer.findings:
                raise
            suite.counts["unexamined"] += 1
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
        left = 0 if self._is_decided else left
        if suite.is_halted or not ((worthwhile and left) or shrinks):
            return
        (target,) = describe(zygote, self._files.source, check=False)
        settings = Settings(
            seed=options.seed,
            seconds=max(left, 1e-3),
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
            crashed = any(done.counts["crashes"] for done in progress.targets)
            self._searcher.crashes += ["it ended a worker of the search"] * crashed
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
    def _core_deadline(self) -> float:
        return self._budget_from + max(self._options.seconds, _LEAST_CORE_SECONDS)

    def _done(self, stage: str) -> None:
        self._result.stages[stage] = round(time.monotonic() - self._started, 2)
