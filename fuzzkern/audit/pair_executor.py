"""The supervisor's handle on a worker that holds one pair."""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from pathlib import Path
from typing import Any

from fuzzkern.audit.cases import ordinary
from fuzzkern.audit.files import Files
from fuzzkern.errors import HarnessError, InternalError, UsageError
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.sources import Source
from fuzzkern.model.call_log import CUT_SHORT, CallLog, log_line
from fuzzkern.model.case import Case
from fuzzkern.model.executor import OutOfTime
from fuzzkern.model.verdict import Verdict
from fuzzkern.synth.plan import Plan
from fuzzkern.workers.catalogue import TargetInfo, describe
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.faults import pinned
from fuzzkern.workers.launcher import MachineTrouble
from fuzzkern.workers.zygotes import Zygote

_PRELOAD = str(Path(__file__).with_name("preload.py"))
_ANSWER = "fuzzkern.audit.session:answer"


class NoVerdict(Exception):
    """The pair cannot be judged here, through no known fault of either file."""


def preloaded(zygote: Zygote) -> TargetInfo:
    """What every examiner's worker starts from."""
    return describe(zygote, Source(_PRELOAD), check=False)[0]


class PairExecutor:
    """A `Executor`, once it has adopted a plan."""

    def __init__(self, replayer: WorkerExecutor, files: Files) -> None:
        self.replayer, self._files = replayer, files
        self.count = 0
        self.precision: str | None = None
        """For cases in the declared dtype, once a loss of precision is known that would hide
        every other bug."""
        self.launched = False
        """A case has seen the candidate launch a kernel of its own."""
        self._calls, self._logged_worker = CallLog(), 0
        self.calls_before = self._calls.so_far()
        """The candidate's calls that came before the latest case, in that case's worker."""
        self._starting: threading.Thread | None = None

    def ask(self, step: str, **given: Any) -> Any:
        """Runs a step of `Session`.

        Raises Death, HarnessError, InternalError, NoVerdict or OutOfTime.
        """
        if self._starting not in (None, threading.current_thread()):
            self._wait()
        files = [str(own) for own in (self._files.reference, self._files.candidate)]
        files.append(str(self._files.harness))
        try:
            answer = self.replayer.job(_ANSWER, files=files, step=step, **given)
        except Death as death:
            if death.how != "failed":
                raise
            case = Case.from_json(given["case"]).dumps() if "case" in given else ""
            raise InternalError(death.detail, case) from None
        except HarnessError as error:
            if str(error).startswith(_PRELOAD):  # The worker never got as far as the pair.
                raise NoVerdict(f"a worker could not start: {error}") from None
            raise
        if "unrunnable" in answer:
            raise NoVerdict(answer["unrunnable"])
        return answer["value"]

    def adopt(self, plan: Plan) -> None:
        self.plan, self._calls = plan, CallLog()  # Cases of another plan could not be replayed.
        self.domain = Domain.from_json(self.ask("domain", plan=plan.to_json()))

    def follow(self, other: PairExecutor) -> None:
        self.plan, self.domain = other.plan, other.domain

    def warm_up(self) -> None:
        """Starts the first worker in the background."""
        if self._starting or self.count:
            return

        def start() -> None:
            # Nothing is judged here, and the first confirmation meets the same trouble again.
            troubles = (Death, InternalError, MachineTrouble, NoVerdict, OutOfTime, UsageError)
            with contextlib.suppress(*troubles):
                case = ordinary(self.plan, self.domain, self.plan.reduced).to_json()
                self.ask("warm_up", plan=self.plan.to_json(), case=case)

        self._starting = threading.Thread(target=start, daemon=True)
        self._starting.start()

    def probe(
        self,
        case: Case,
        *,
        final: bool = False,
        repeat: bool = True,
        precision: str | None = None,
        allowance: float | None = None,
        arch: bool = False,
        watch: bool = False,
    ) -> Verdict:
        """An audit names no further architecture, so `arch` changes nothing."""
        self.count += 1
        usual = self.precision if case.dtype == self.plan.dtypes[0] else None
        options = {"final": final, "precision": precision or usual, "allowance": allowance}
        run = partial(self._probe, case, repeat=repeat, watch=watch, **options)
        return pinned(run(), partial(run, blocking=True)) if final else run()

    def _probe(self, case: Case, **options: Any) -> Verdict:
        if case.history:
            self.close()
        self.calls_before = self._calls.so_far()
        try:
            answer = self.ask("probe", plan=self.plan.to_json(), case=case.to_json(), **options)
        except Death as death:
            self._calls = CallLog()
            return death.verdict(case, self.domain)
        self.launched |= answer["custom"]
        verdict = Verdict.from_json(answer["verdict"])
        if answer.get("calls"):
            self._log_calls(case, answer["worker"], answer["calls"], verdict.outcome == "invalid")
        if verdict.device_lost or case.history:
            self.replayer.close()
        return verdict

    def _log_calls(self, case: Case, worker: int, calls: int, was_cut: bool) -> None:
        if worker != self._logged_worker:
            self._calls, self._logged_worker = CallLog(), worker
            self.calls_before = self._calls.so_far()
        lines = [log_line(case.dumps(), calls - was_cut)] * (calls > was_cut)
        self._calls.extend("\n".join(lines + [CUT_SHORT] * was_cut))

    def refresh(self) -> None:
        if self.count:  # Or else only the reference has run there, to warm it up.
            self.close()

    def close(self) -> None:
        self._wait()
        self.replayer.close()

    def _wait(self) -> None:
        if self._starting is not None:
            self._starting.join()
            self._starting = None
