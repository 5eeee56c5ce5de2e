"""Tries again, less and less often, while something outside the run kills its processes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import Interrupted, MachineTrouble

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_PATIENCE_SECONDS = 60.0

T = TypeVar("T")


class Backoff:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._delay, self._since = _FIRST_DELAY, 0.0

    def wait(self, interrupted: Callable[[], bool]) -> None:
        """Sleeps twice as long as the last time, or until `interrupted`."""
        until = time.monotonic() + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        while time.monotonic() < until and not interrupted():
            time.sleep(0.01)

    def after_kill(self, how: object, interrupted: Callable[[], bool]) -> None:
        """Waits. Raises MachineTrouble once the kills have gone on for a minute, or Interrupted."""
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since > _PATIENCE_SECONDS:
            raise MachineTrouble(
                f"every worker was killed for {_PATIENCE_SECONDS:.0f} s ({how}), by another"
                " program or by the system when it was short of memory"
            )
        self.wait(interrupted)
        if interrupted():
            raise Interrupted


def despite_kills(attempt: Callable[[], T], interrupted: Callable[[], bool]) -> T:
    """Repeats `attempt` while its worker is killed from outside. Raises as `after_kill` does."""
    backoff = Backoff()
    while True:
        try:
            return attempt()
        except Death as death:
            if not death.came_from_outside:
                raise
            backoff.after_kill(death, interrupted)
