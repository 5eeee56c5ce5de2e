"""How a target's value variants are run."""

from __future__ import annotations

from enum import IntEnum


class ScreenMode(IntEnum):
    OFF = 0
    BATCH = 1
    """Kernel and reference are called for each variant."""
    GRAPH = 2
    """On a GPU, what can be captured is replayed from a CUDA graph."""

    def lowered(self) -> ScreenMode:
        return ScreenMode(max(self - 1, 0))
