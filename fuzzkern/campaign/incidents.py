"""Counts exits of search workers that are no kernel's fault: kills, leaks, a hung reference."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable

from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import AnyWorker
from fuzzkern.workers.processes import Worker
from fuzzkern.workers.restarts import Backoff
from fuzzkern.workers.stalls import stalled_reference

_MOST_KILLS_OF_A_CASE = 8
"""After so many the case itself is suspected, since it may be what uses up the system's memory."""


class Incidents:
    """The incidents of one target. Each method returns what to add to the target's counts."""

    def __init__(self, notes: dict[str, str]) -> None:
        """An example of each kind goes into `notes`, under the name of its count."""
        self._notes, self._backoff = notes, Backoff()
        self._killed = deque[bytes](maxlen=256)

    def interrupted(self, worker: AnyWorker) -> Counter[str]:
        """Counts a worker that we stop, because its turn is over or it has grown too large."""
        counts = Counter[str]()
        if not isinstance(worker, Worker):  # It is on another machine.
            counts["recycled"] = int(worker.is_worn)
        elif worker.wear and worker.is_worn:
            name = "recycled" if worker.wear.is_leak else "reloaded"
            counts[name], self._notes[name] = 1, worker.wear.reason
        else:
            try:
                worker.await_reference()
            except Death as death:
                counts = self.stalled(death)
        return counts

    def stalled(self, death: Death) -> Counter[str]:
        """Counts a worker that was ended because its reference hung. Empty for other deaths."""
        if not (message := stalled_reference(death)):
            return Counter()
        dims = Case.loads(death.case).dims if death.case else {}
        self._notes["stalled"] = f"{message}, with the dims {dict(dims)}"
        return Counter(stalled=1, stalled_seconds=round(float(death.detail.split()[0])))

    def killed(self, death: Death, worker: AnyWorker, is_over: Callable[[], bool]) -> Counter[str]:
        """Counts a worker killed from outside, whose case should run again. Empty otherwise.

        Backs off first, for longer with each worker in a row that was killed before it ran a case.
        """
        if not death.came_from_outside:
            return Counter()
        if death.phase != Phase.IDLE and death.case:
            self._killed.append(death.case)
            if self._killed.count(death.case) >= _MOST_KILLS_OF_A_CASE:
                return Counter()
        if worker.status.counts["cases"]:
            self._backoff.reset()
        self._notes["killed"] = str(death)
        self._backoff.wait(is_over)
        return Counter(crashes=1, killed=1)
