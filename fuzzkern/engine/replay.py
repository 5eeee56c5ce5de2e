"""Runs single cases for triage, in a worker that is replaced whenever it dies."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fuzzkern.cases.case import Case
from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.deaths import Death
from fuzzkern.engine.processes import Interrupted, Worker
from fuzzkern.engine.settings import Limits
from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.triage.prober import OutOfTime

_SHORTEST_TIMEOUT = {"cpu": 0.5, "cuda": 3.0}
"""A new CUDA context loads its libraries during the first call."""


def impatient(limits: Limits, device: str, slowest: float) -> float:
    """A timeout for a kernel that is known to hang, from how long its other calls take."""
    return min(limits.timeout, max(_SHORTEST_TIMEOUT[device.partition(":")[0]], 10 * slowest))


class Replayer:
    """A `Prober`."""

    def __init__(self, target: TargetInfo, limits: Limits, log: Path | None):
        self._target, self.limits, self._log = target, limits, log
        self._worker: Worker | None = None
        self._slowest = 0.0
        self._used = self._hangs = False
        self.count = 0
        self.deadline: Callable[[], float] = lambda: math.inf

    def probe(
        self,
        case: Case,
        *,
        final: bool = False,
        repeat: bool = True,
        precision: str | None = None,
        allowance: float | None = None,
    ) -> Verdict:
        self.count += 1
        timeout = self.limits.timeout
        if self._hangs and not final:
            timeout = impatient(self.limits, self._target.zygote.device, self._slowest)
        try:
            worker, self._used = self._ready(), True
            worker.send(
                "replay",
                case=case.to_json(),
                final=final,
                repeat=repeat,
                precision=precision,
                allowance=allowance,
            )
            answer = worker.receive(self._is_late, lambda: timeout)
        except Interrupted:
            self.close()
            raise OutOfTime from None
        except Death as death:
            self.close()
            self._hangs |= death.how == "timeout"
            return death.verdict(case, self._target.domain)
        self._slowest = max(self._slowest, worker.board.slowest)
        verdict = Verdict.from_json(answer["verdict"])
        if verdict.device_lost:
            self.close()
        return verdict

    def script(self, case: Case) -> str:
        """Statements that build the case's inputs."""
        worker = self._ready()
        worker.send("script", case=case.to_json())
        try:
            return worker.receive()["text"]
        except Death as death:
            raise UsageError(f"cannot build this case's inputs: {death}") from None

    def job(self, function: str, **arguments: Any) -> Any:
        """`module:function(target, device, clock, **arguments)` in the worker, with JSON each way.

        Raises Death if the worker does not survive it; the next call then gets a fresh one.
        """
        try:
            worker, self._used = self._ready(), True
            worker.send("job", function=function, arguments=arguments)
            return worker.receive(self._is_late)["value"]
        except Interrupted:
            self.close()
            raise OutOfTime from None
        except (Death, HarnessError):
            self.close()
            raise

    def refresh(self) -> None:
        if self._used:
            self.close()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker, self._used = None, False

    def _ready(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._target.zygote, self._target.source, self.limits, self._log)
            self._worker.load(self._is_late)
        return self._worker

    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline()
