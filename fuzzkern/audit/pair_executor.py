"""The executor of an audit: a `WorkerExecutor` whose worker builds its target from a pair."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fuzzkern.audit.files import Files
from fuzzkern.errors import HarnessError, InternalError, UsageError
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.sources import Source
from fuzzkern.model.call_log import CUT_SHORT, CallLog, log_line
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, OutOfTime, When
from fuzzkern.model.shapes import Dims
from fuzzkern.synth.plan import Plan
from fuzzkern.workers.catalogue import TargetInfo, describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.faults import pinned
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import Zygote

_PRELOAD = str(Path(__file__).with_name("preload.py"))
_RUN_STEP = "fuzzkern.audit.session:run_step"
quick_request = partial(ExecRequest, effort=Effort.SEARCH, repeats=When.NEVER)


class NoVerdict(Exception):
    """The pair cannot be judged here, through no known fault of either file."""


class TookTooLong(NoVerdict):
    """A step that the audit can do without was given up, most often while a kernel compiled."""


def is_candidates_fault(death: Death) -> bool:
    return death.phase == Phase.KERNEL and death.how != "memory" and not death.came_from_outside


def preloaded(zygote: Zygote) -> TargetInfo:
    """The placeholder target that the worker of every `PairExecutor` starts with."""
    return describe(zygote, Source(_PRELOAD), check=False)[0]


class PairExecutor(WorkerExecutor):
    """Runs the steps of a `Session` in its worker, and cases too once it has adopted a plan."""

    def __init__(self, start: TargetInfo, limits: Limits, log: Path, files: Files) -> None:
        super().__init__(start, limits, log)
        paths = [*map(str, (files.reference, files.candidate, files.harness, files.settings or ""))]
        self._pair: dict[str, Any] = {"files": paths, "adopted": None}
        self.precision: str | None = None
        """For cases in the declared dtype, so that a known loss of precision hides no other bug."""
        self.used_tf32 = False
        """Whether a kernel of the candidate has been seen to multiply matrices as tf32."""
        self._launched = self._watch_calls = False
        self._calls, self._logged_worker = CallLog(), 0
        self.calls_before = self._calls.so_far()
        """The candidate's calls that came before the latest case, in that case's worker."""
        self._starting: threading.Thread | None = None
        self.crashes: list[str] = []
        """Each time that the candidate has hung, ended its worker or faulted the device."""

    def ask(self, step: str, case: str = "", **given: Any) -> Any:
        """Calls the method `step` of the worker's `Session`. An InternalError will name `case`.

        Also raises Death, HarnessError, NoVerdict or OutOfTime.
        """
        self._wait_for_warm_up()
        try:
            answer = self.job(_RUN_STEP, step=step, **self._pair, **given)
        except Death as death:
            self.crashes += [str(death)] * (step != "survey" and is_candidates_fault(death))
            if death.how != "failed":
                raise
            raise InternalError(death.detail, case) from None
        except HarnessError as error:
            if str(error).startswith(_PRELOAD):  # The worker never got as far as the pair.
                raise NoVerdict(f"a worker could not start: {error}") from None
            raise
        if "unrunnable" in answer:
            raise NoVerdict(answer["unrunnable"])
        return answer["value"]

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Raises TookTooLong after `seconds` and one timeout, so that a hang still shows."""
        usual, seconds = self.deadline, seconds + self.limits.timeout
        end = time.monotonic() + seconds
        self.deadline = lambda: min(usual(), end)
        try:
            yield
        except OutOfTime:
            if time.monotonic() > usual():
                raise
            raise TookTooLong(f"it took over {seconds:.0f} s") from None
        finally:
            self.deadline = usual

    def adopt(self, plan: Plan, domain: Domain | None = None) -> None:
        """Runs later cases under `plan`. Without its `domain`, the worker is asked for that."""
        self._wait_for_warm_up()
        self.plan, self._pair["adopted"] = plan, plan.to_json()
        self._calls = CallLog()  # Cases of another plan could not be replayed.
        self.domain = domain or Domain.from_json(self.ask("domain"))
        self.target = replace(self.target, domain=self.domain)

    def amend(self, plan: Plan) -> None:
        """As `adopt`, for a plan under which the earlier cases are still valid."""
        calls = self._calls
        self.adopt(plan, self.domain if plan.grad == self.plan.grad else None)
        self._calls = calls

    def follow(self, plan: Plan, domain: Domain, precision: str | None) -> None:
        """Takes on another executor's settings."""
        if self._pair["adopted"] is None or plan is not self.plan:
            self.adopt(plan, domain)
        self.precision = precision

    def nearest(self, start: Dims, wanted: Dims) -> dict[str, int]:
        return self.ask("nearest", start=start, wanted=wanted)

    def completed(self, dims: Dims) -> dict[str, int]:
        return self.ask("completed", dims=dims) if self.plan.has_free_axes else dict(dims)

    def has_room(self, dims: Dims) -> bool:
        return self.ask("has_room", dims=dims)

    def warm_up(self) -> None:
        """Starts the first worker in the background."""

        def start() -> None:
            # Nothing is judged here, and the first confirmation meets the same trouble again.
            troubles = (Death, InternalError, MachineTrouble, NoVerdict, OutOfTime, UsageError)
            with contextlib.suppress(*troubles):
                self.ask("warm_up")

        if not (self._starting or self.count):
            self._starting = threading.Thread(target=start, daemon=True)
            self._starting.start()

    def launches_a_kernel(self, case: Case) -> bool:
        """Whether the candidate has launched a custom kernel, or does so on `case`."""
        if not self._launched:
            self._watch_calls = True
            self.run([quick_request(case)])
            self._watch_calls = False
        return self._launched

    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]:
        """A device fault of the probes or of the reference is not counted as the candidate's."""
        results = []
        for request in requests:
            earlier, (result,) = len(self.crashes), super().run([request])
            if request.effort is Effort.SEARCH and request.probes and not request.gross:
                result = pinned(self._run_once, request, result)
            verdict = result.verdict
            if verdict.blames_reference or (verdict.outcome == "judged" and not verdict.violations):
                del self.crashes[earlier:]
            results.append(result)
        return results

    def _send(self, request: ExecRequest) -> ExecResult:
        if not request.precision and request.case.dtype == self.plan.dtypes[0]:
            request = replace(request, precision=self.precision)
        case, self.calls_before = request.case.dumps(), self._calls.so_far()
        try:
            answer = self.ask("run", case, request=request.to_json(), watch=self._watch_calls)
        except Death:
            self._calls = CallLog()
            raise
        result, calls = ExecResult.from_json(answer["result"]), answer["calls"]
        self.crashes += [
            v.message for v in result.verdict.violations if v.kind in ("device", "exit")
        ]
        self.used_tf32 |= result.used_tf32
        self._launched |= bool(result.launches or answer["extensions"])
        if calls:
            if answer["worker"] != self._logged_worker:
                self._calls, self._logged_worker = CallLog(), answer["worker"]
                self.calls_before = self._calls.so_far()
            was_cut = result.verdict.outcome == "invalid"
            lines = [log_line(case, calls - was_cut)] * (calls > was_cut)
            self._calls.extend("\n".join(lines + [CUT_SHORT] * was_cut))
        return result

    def refresh(self) -> None:
        if self.count:  # Or else only the reference has run there, to warm it up.
            self.close()

    def close(self) -> None:
        """Does not wait for the worker's end, since CUDA takes a second to let it go."""
        self._wait_for_warm_up()
        worker, self._worker, self._used = self._worker, None, False
        if worker:
            self._slots.release()
            threading.Thread(target=worker.close).start()

    def _wait_for_warm_up(self) -> None:
        if self._starting and self._starting is not threading.current_thread():
            self._starting.join()
            self._starting = None
