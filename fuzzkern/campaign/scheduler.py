"""Shares the search workers' time among the targets."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence

from fuzzkern.campaign.target_fuzzer import TargetFuzzer
from fuzzkern.workers.settings import Settings

_PROGRESS_BONUS = 4.0
"""A target that has stalled keeps a quarter of the share: many bugs come with no new feature."""
_LEARNING_BONUS = 4.0
"""Added for the target that finds new features fastest, and in proportion for the others."""
_LONGEST_TURN = 120.0
_WORTHWHILE_TURN = 20.0
"""A worker takes seconds to start on a GPU."""


class TargetScheduler:
    """Each turn goes to the target that has had the least time for its weight.

    All of a turn counts, so a target that keeps crashing spends only its own time on restarts.
    """

    def __init__(
        self,
        targets: Sequence[TargetFuzzer],
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        served: Mapping[str, float] | None = None,
    ) -> None:
        """`served` is each target's time in earlier runs. The least served gets the first turn."""
        self._weights, self._clock, earlier = settings.weights, clock, served or {}
        past = {t.name: earlier.get(t.name, 0) / self._weights.get(t.name, 1) for t in targets}
        self._targets = sorted(targets, key=lambda target: past[target.name])
        self._used = dict.fromkeys(past, 0.0)
        self._workers: Counter[str] = Counter()
        self._lock, self._charged_at = threading.Lock(), clock()
        each = (settings.seconds or math.inf) / math.ceil(len(targets) / settings.workers)
        self.turn_seconds = min(each, _LONGEST_TURN, max(each / 4, _WORTHWHILE_TURN))
        """Short enough for every target to get a turn within the time limit."""
        self.rotates_targets = bool(settings.seconds or not settings.cases)
        """False if only `--cases` bounds the run, which must then be reproducible."""

    def acquire(self, excluded: Container[str] = ()) -> TargetFuzzer | None:
        """Returns the target for a free worker, or None. Call `release` when its turn ends."""
        with self._lock:
            if target := self._most_behind(excluded, None):
                self._workers[target.name] += 1
            return target

    def release(self, target: TargetFuzzer) -> None:
        with self._lock:
            self._charge_time()
            self._workers[target.name] -= 1

    def may_stay(self, target: TargetFuzzer, excluded: Container[str] = ()) -> bool:
        """Returns whether a worker whose turn has ended would get the same target again."""
        with self._lock:
            return not self.rotates_targets or self._most_behind(excluded, target) is target

    def _most_behind(
        self, excluded: Container[str], current: TargetFuzzer | None
    ) -> TargetFuzzer | None:
        self._charge_time()

        def usage(target: TargetFuzzer) -> float:
            """Returns its weighted time, including the turns that other workers have begun."""
            turns = self._workers[target.name] - (target is current)
            return self._used[target.name] + turns * self.turn_seconds / self._weight(target)

        allowed = (target for target in self._targets if target.name not in excluded)
        eligible = [target for target in allowed if target.has_work or target is current]
        return min(eligible, key=lambda t: (usage(t), t is not current), default=None)

    def _charge_time(self) -> None:
        elapsed, self._charged_at = self._clock() - self._charged_at, self._clock()
        for target in self._targets:
            self._used[target.name] += elapsed * self._workers[target.name] / self._weight(target)

    def _weight(self, target: TargetFuzzer) -> float:
        bonus = _PROGRESS_BONUS if target.makes_progress else 1
        if target.makes_progress and (fastest := max(each.learning_rate for each in self._targets)):
            bonus += _LEARNING_BONUS * target.learning_rate / fastest
        return self._weights.get(target.name, 1.0) * bonus
