"""Reports which part of a case is running, so that a hang or a crash is blamed rightly."""

from __future__ import annotations

import sys
from enum import IntEnum
from typing import Any


class Phase(IntEnum):
    IDLE = 0
    OURS = 1
    """Building inputs, the reference, the oracle: a death here is not the kernel's."""
    KERNEL = 2
    COMPILING = 3
    """Inside the kernel's call, but compiling or importing, which the timeout does not count."""
    PROBING = 4
    """Compiling a kernel with and without probes, which may be to blame if the compiler dies."""


class Clock:
    """Does nothing. A worker's subclass writes the phase to memory that the supervisor reads."""

    def enter(self, phase: Phase) -> None:
        """Starts the phase's time anew."""

    def pause(self, paused: bool) -> None:
        """Brackets compiling or importing. Calls may nest."""

    def allow_memory(self, size: int) -> None:
        """Replaces the limit on host memory with this many bytes. 0 restores it."""


def pause_during_imports(clock: Clock) -> None:
    """Stops the clock during imports: a launcher often imports its library at its first call."""
    bootstrap = sys.modules["importlib._bootstrap"]
    find_and_load = bootstrap._find_and_load

    def timed(*args: Any) -> Any:
        clock.pause(True)
        try:
            return find_and_load(*args)
        finally:
            clock.pause(False)

    bootstrap._find_and_load = timed  # type: ignore[attr-defined]
