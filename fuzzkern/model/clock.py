"""Tells whoever watches a case which part of it is running."""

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
    """Compiling a kernel and its twin. If the compiler dies here, the probes may be to blame."""


class Clock:
    """This one tells nobody. A worker's writes to memory that the supervisor reads."""

    def enter(self, phase: Phase) -> None:
        """Starts the phase's time anew."""

    def pause(self, paused: bool) -> None:
        """Brackets compiling or importing. Calls may nest."""


def pause_during_imports(clock: Clock) -> None:
    """A launcher often imports its library on the first call; that is no hang."""
    bootstrap = sys.modules["importlib._bootstrap"]
    find_and_load = bootstrap._find_and_load

    def timed(*args: Any) -> Any:
        clock.pause(True)
        try:
            return find_and_load(*args)
        finally:
            clock.pause(False)

    bootstrap._find_and_load = timed  # type: ignore[attr-defined]
