"""Shares the search workers' time among the targets."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from fuzzkern.workers.settings import Settings

_PROGRESS_BONUS = 4.0
"""A target that has stalled keeps a quarter of the share: many bugs come with no new feature."""
_LONGEST_TURN = 120.0
_WORTHWHILE_TURN = 20.0
"""A worker takes seconds to start on a GPU."""


class Claimant(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def makes_progress(self) -> bool: ...


T = TypeVar("T", bound=Claimant)


class TargetScheduler(Generic[T]):
    """Each turn goes to the target that has had the least time for its weight.

    All of a turn counts, so a target that keeps crashing spends only its own time on restarts.
    """

    def __init__(
        self,
        hunts: Sequence[T],
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        served: Mapping[str, float] | None = None,
    ) -> None:
        """`served` is each target's time in earlier runs. The least served gets the first turn."""
        self._weights, self._clock, earlier = settings.weights, clock, served or {}
        self._hunts = sorted(
            hunts, key=lambda hunt: earlier.get(hunt.name, 0) / self._weights.get(hunt.name, 1)
        )
        self._used = dict.fromkeys((hunt.name for hunt in hunts), 0.0)
        self._manned: Counter[str] = Counter()
        self._lock, self._counted = threading.Lock(), clock()
        each = (settings.seconds or math.inf) / math.ceil(len(hunts) / settings.workers)
        self.turn = min(each, _LONGEST_TURN, max(each / 4, _WORTHWHILE_TURN))
        """Seconds. Every target gets one within the time limit."""
        self.takes_turns = bool(settings.seconds or not settings.cases)
        """A run of so many cases does not, as it has to repeat."""

    def take(self, barred: Container[str] = ()) -> T | None:
        """Call `leave` afterwards."""
        with self._lock:
            if hunt := self._neediest(barred):
                self._manned[hunt.name] += 1
            return hunt

    def leave(self, hunt: T) -> None:
        with self._lock:
            self._count()
            self._manned[hunt.name] -= 1

    def may_stay(self, hunt: T, barred: Container[str] = ()) -> bool:
        """At the end of a turn: whether the worker would get the same target again."""
        with self._lock:
            return not self.takes_turns or self._neediest(barred, hunt) is hunt

    def _neediest(self, barred: Container[str], own: T | None = None) -> T | None:
        self._count()

        def need(hunt: T) -> float:
            """Counts the turns that other workers are in the middle of."""
            turns = self._manned[hunt.name] - (hunt is own)
            return self._used[hunt.name] + turns * self.turn / self._weight(hunt)

        able = [h for h in self._hunts if (h.has_work or h is own) and h.name not in barred]
        return min(able, key=lambda hunt: (need(hunt), hunt is not own), default=None)

    def _count(self) -> None:
        elapsed, self._counted = self._clock() - self._counted, self._clock()
        for hunt in self._hunts:
            self._used[hunt.name] += elapsed * self._manned[hunt.name] / self._weight(hunt)

    def _weight(self, hunt: T) -> float:
        return self._weights.get(hunt.name, 1.0) * (_PROGRESS_BONUS if hunt.makes_progress else 1)
