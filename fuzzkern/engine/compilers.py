"""Spare workers that run the cases which need a kernel compiled, so that the search need not wait.

They fill Triton's disk cache, from which the search worker loads the next such case's kernels.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable

from fuzzkern.cases.case import Case
from fuzzkern.engine.replay import Replayer
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.triage.prober import OutOfTime

_BACKLOG = 8
"""Short, so that what is compiled is what the search wants now."""
_RETRY_SECONDS = 60.0
_IDLE_SECONDS = 30.0
_ALLOWANCE = 2e6


class ColdCases:
    def __init__(self) -> None:
        self._waiting: queue.Queue[Case] = queue.Queue(_BACKLOG)
        self._taken: dict[str, float] = {}

    def offer(self, case: Case, key: str) -> None:
        """Dropped if that specialisation is being seen to, or if the spare workers are behind."""
        now = time.monotonic()
        if (
            now - self._taken.get(key, -_RETRY_SECONDS) >= _RETRY_SECONDS
            and not self._waiting.full()
        ):
            self._taken = {k: t for k, t in self._taken.items() if now - t < _RETRY_SECONDS}
            self._taken[key] = now
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(case)

    def work(
        self,
        replayer: Replayer,
        judged: Callable[[Case, Verdict], None],
        is_over: Callable[[], bool],
    ) -> None:
        """One spare worker's loop. Its process starts with the first case, and ends when idle."""
        replayer.deadline = lambda: 0 if is_over() else float("inf")
        used = time.monotonic()
        with contextlib.closing(replayer), contextlib.suppress(OutOfTime):
            while not is_over():
                try:
                    case = self._waiting.get(timeout=0.1)
                except queue.Empty:
                    if time.monotonic() - used > _IDLE_SECONDS:
                        replayer.close()
                    continue
                judged(case, replayer.probe(case, allowance=_ALLOWANCE))
                used = time.monotonic()
