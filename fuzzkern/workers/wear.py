"""Decides when a worker has grown enough to be replaced, and whether that growth is a leak."""

from __future__ import annotations

import heapq
from typing import NamedTuple

_MOST_LEAKED_HANDLES = 256
_ONE_OFF_STEPS = 3
"""A library such as cuBLAS loads on first use, in a jump. A leak goes on after the largest few."""
_MOST_GROWTH = 1.5
"""A worker is replaced once it has grown by this multiple of a case's limit, for any cause."""


class Reading(NamedTuple):
    """What a worker holds between cases."""

    memory: int
    """Bytes, `code` included."""
    code: int
    """Bytes that it gained while it compiled or loaded kernels, or imported modules for them."""
    handles: int
    """Open files and threads."""


class Wear:
    def __init__(self, loaded: int, limit: int) -> None:
        """`loaded` is the worker's memory once it has its harness, and `limit` that of a case."""
        self._loaded, self._limit = loaded, limit
        self._latest = Reading(loaded, 0, 0)
        self._first_handles: int | None = None
        self._steps: list[int] = []
        self.reason = ""
        """What grew, and by how much; empty while the worker may go on."""
        self.is_leak = False

    @property
    def baseline(self) -> int:
        """The memory from which that of a case is counted."""
        return min(self._latest.memory, self._loaded + int(_MOST_GROWTH * self._limit))

    def add(self, reading: Reading) -> None:
        """Updates `reason` and `is_leak`. Readings must come at even intervals."""
        step = (reading.memory - reading.code) - (self._latest.memory - self._latest.code)
        self._steps = heapq.nlargest(_ONE_OFF_STEPS, [*self._steps, max(step, 0)])
        self._latest = reading
        if self._first_handles is None:
            self._first_handles = reading.handles
        grown, handles = reading.memory - self._loaded, reading.handles - self._first_handles
        steady = grown - reading.code - sum(self._steps)
        if handles > _MOST_LEAKED_HANDLES:
            self.reason, self.is_leak = f"open files and threads grew by {handles}", True
        elif steady > self._limit / 2 or grown > _MOST_GROWTH * self._limit:
            self.is_leak = steady > self._limit / 2 or reading.code < grown / 2
            self.reason = (
                f"host memory grew by {_megabytes(grown)}: {_megabytes(reading.code)} while"
                f" loading code, {_megabytes(sum(self._steps))} in the {_ONE_OFF_STEPS} largest"
                f" other steps, and {_megabytes(steady)} steadily"
            )


def _megabytes(size: int) -> str:
    return f"{max(size, 0) / 2**20:,.0f} MB"
