"""Spare workers that run the cases which need a kernel compiled, so that the search need not wait.

They fill Triton's disk cache, from which the search worker loads the next such case's kernels.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from fuzzkern.errors import InternalError, UsageError
from fuzzkern.model.case import Case
from fuzzkern.model.executor import Effort, ExecRequest, OutOfTime, When, verdict_of
from fuzzkern.model.verdict import Verdict
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble

_BACKLOG = 8
"""For each target. Short, so that what is compiled is what the search wants now."""
_RETRY_SECONDS = 60.0
_IDLE_SECONDS = 30.0
_ALLOWANCE = 2e6


@dataclass(frozen=True)
class ColdCase:
    """A case that the search skipped, because one of its kernels has yet to be compiled."""

    target: str
    case: Case
    new_executor: Callable[[], WorkerExecutor]
    judged: Callable[[Case, Verdict], None]
    failed: Callable[[InternalError], None] = lambda error: None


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


class ColdCases:
    """The queue of one device's cold cases, and the spare workers' loop."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[ColdCase]] = {}
        self._taken: dict[tuple[str, str], float] = {}
        self._busy: Counter[str] = Counter()
        self._lock = threading.Lock()

    def offer(self, cold: ColdCase, key: str) -> None:
        """Dropped if that specialisation is being seen to, or if the spare workers are behind."""
        now = time.monotonic()
        with self._lock:
            waiting = self._waiting.setdefault(cold.target, deque())
            taken = self._taken.get((cold.target, key), -_RETRY_SECONDS)
            if now - taken >= _RETRY_SECONDS and len(waiting) < _BACKLOG:
                self._taken = {k: t for k, t in self._taken.items() if now - t < _RETRY_SECONDS}
                self._taken[cold.target, key] = now
                waiting.append(cold)

    def work(self, is_over: Callable[[], bool]) -> None:
        """One spare worker's loop. Its process starts with the first case, and ends when idle."""
        with contextlib.ExitStack() as current, contextlib.suppress(OutOfTime):
            target, used = "", time.monotonic()
            while not is_over():
                if (cold := self._next(target)) is None:
                    time.sleep(0.1)
                    if time.monotonic() - used > _IDLE_SECONDS:
                        current.close()
                        target = ""
                    continue
                if cold.target != target:
                    current.close()
                    target = cold.target
                    executor = current.enter_context(contextlib.closing(cold.new_executor()))
                    executor.deadline = lambda: 0 if is_over() else math.inf
                # The search meets the same trouble, and deals with it.
                with contextlib.suppress(MachineTrouble, UsageError):
                    try:
                        cold.judged(cold.case, verdict_of(executor, _request(cold.case)))
                    except InternalError as error:
                        cold.failed(error)
                with self._lock:
                    self._busy[target] -= 1
                used = time.monotonic()

    def _next(self, loaded: str) -> ColdCase | None:
        """From the target that has the fewest spare workers; changing over costs about one."""
        with self._lock:
            waiting = [name for name, cases in self._waiting.items() if cases]
            if not waiting:
                return None
            name = min(waiting, key=lambda name: self._busy[name] - (name == loaded) / 2)
            self._busy[name] += 1
            return self._waiting[name].popleft()
