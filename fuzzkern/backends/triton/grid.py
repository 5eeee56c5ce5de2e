"""The launch grid, and CUDA's limits on it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from fuzzkern.backends.triton.errors import genuine
from fuzzkern.model.trace import Overrun, Trace

Grid = tuple[int, int, int]

EMPTY = (0, 0, 0)
LIMITS = (2**31 - 1, 65_535, 65_535)


def checked_grid(grid: Sequence[Any], kernel: str, trace: Trace) -> Grid:
    """`grid` as three integers. Past a limit, record the overrun and fail as CUDA does."""
    try:
        x, y, z = map(operator.index, (grid[0], *grid[1:], 1, 1)[:3])
    except (TypeError, IndexError) as error:
        genuine(error)
        raise
    if 0 < x <= LIMITS[0] and 0 < y <= LIMITS[1] and 0 < z <= LIMITS[2]:
        return (x, y, z)
    if min(x, y, z) <= 0:
        return EMPTY  # Triton skips an empty launch before CUDA can object to it.
    axes = zip("xyz", (x, y, z), LIMITS, strict=True)
    axis, size, limit = next(axis for axis in axes if axis[1] > axis[2])
    trace.overrun = trace.overrun or Overrun("grid", kernel, size, limit)
    problem = f"grid axis {axis} of {kernel} is {size}, above {limit}"
    raise genuine(RuntimeError(f"Triton Error [CUDA]: invalid argument ({problem})"))
