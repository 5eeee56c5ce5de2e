"""Workers that fill Triton's disk cache, so that a search need not wait for the compiler.

A compile worker is sent one build, and has no CUDA context. A spare worker runs a whole case on the
device, which compiles whatever that case needs.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fuzzkern.campaign.compile_queue import ColdCase, CompileQueue
from fuzzkern.errors import InternalError, UsageError
from fuzzkern.model.builds import MissingBuild
from fuzzkern.model.case import Case
from fuzzkern.model.executor import Effort, ExecRequest, OutOfTime, When, verdict_of
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble

_COMPILE_JOB = "fuzzkern.workers.compile_job:compile_build"
_IDLE_SECONDS = 30.0
_ALLOWANCE = 2e6


def _request(case: Case, checks: When = When.ALWAYS) -> ExecRequest:
    return ExecRequest(
        case, effort=Effort.SEARCH, repeats=checks, witnesses=checks, cost_limit=_ALLOWANCE
    )


@contextlib.contextmanager
def compiling_ahead(
    new_executor: Callable[[], WorkerExecutor], cases: Iterable[Case], workers: int
) -> Iterator[None]:
    """Runs cases like those that a search will get to, and drops their verdicts.

    They stop at the first failure, lest each of them crash or hang on the same bug.
    """
    waiting, over = deque(cases), threading.Event()

    def work() -> None:
        troubles = (IndexError, OutOfTime, MachineTrouble, UsageError, InternalError)
        with contextlib.closing(new_executor()) as spare, contextlib.suppress(*troubles):
            spare.deadline = lambda: 0 if over.is_set() else math.inf
            while not over.is_set():
                if verdict_of(spare, _request(waiting.popleft(), When.NEVER)).violations:
                    over.set()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(workers)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for thread in threads:
            thread.join()


class _Idle(NamedTuple):
    role: Hashable
    executor: WorkerExecutor
    since: float


class ColdCases(CompileQueue):
    """One device's queue, and the loop of each thread that works through it."""

    def __init__(self) -> None:
        super().__init__()
        self._idle: list[_Idle] = []
        """Workers that can be used again, the longest idle first."""
        self._threads, self._lock = 0, threading.Lock()

    def work(self, is_over: Callable[[], bool]) -> None:
        """One thread's loop. Its workers start when they are needed, and end when idle."""
        with self._lock:
            self._threads += 1
        try:
            with contextlib.suppress(OutOfTime):
                while not is_over():
                    if step := self.next_step(patience=0.1):
                        (request, build), started = step, time.monotonic()
                        with self._worker(request.cold, build is None, is_over) as executor:
                            is_done = _take_step(executor, request.cold, build)
                        self.finish(request, time.monotonic() - started, is_done)
                    self._close_idle()
        finally:
            with self._lock:
                self._threads -= 1
            self._close_idle()

    @contextlib.contextmanager
    def _worker(
        self, cold: ColdCase, uses_device: bool, is_over: Callable[[], bool]
    ) -> Iterator[WorkerExecutor]:
        """An idle worker, or a new one. A compile worker serves every target of its harness."""
        executor = cold.new_executor()
        role = uses_device, cold.target if uses_device else executor.target.source.location
        if not uses_device:
            executor.limits = replace(executor.limits, arch="", uses_device=False)
        with self._lock:
            if idle := next((each for each in reversed(self._idle) if each.role == role), None):
                self._idle.remove(idle)
                executor = idle.executor
        executor.deadline = lambda: 0 if is_over() else math.inf
        try:
            yield executor
        finally:
            with self._lock:
                self._idle.append(_Idle(role, executor, time.monotonic()))

    def _close_idle(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        with self._lock:
            fresh = [each for each in self._idle if each.since > oldest]
            kept = fresh[max(len(fresh) - self._threads, 0) :]
            ending, self._idle = [each for each in self._idle if each not in kept], kept
        for each in ending:
            each.executor.close()


def _take_step(executor: WorkerExecutor, cold: ColdCase, build: MissingBuild | None) -> bool:
    """Compiles the build, or with none runs the case. Returns False if the case has to be run."""
    if build:
        # Running the case meets a compiler's crash again, and gives it a verdict.
        with contextlib.suppress(Death, MachineTrouble, UsageError, InternalError):
            return executor.job(_COMPILE_JOB, build=build)
        return False
    # The search meets the same trouble, and deals with it.
    with contextlib.suppress(MachineTrouble, UsageError):
        try:
            cold.judged(cold.case, verdict_of(executor, _request(cold.case)))
        except InternalError as error:
            cold.failed(error)
    return True
