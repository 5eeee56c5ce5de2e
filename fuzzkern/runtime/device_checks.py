"""Checks of guard zones and results that run on the GPU, so that the host waits only once."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch

from fuzzkern.model.dtypes import FLOATS


class Kind(IntEnum):
    COPY = 0
    """Reads 1 if the bytes at `first` differ from those at `second`, and 0 otherwise."""
    FILLED = 1
    """Reads 1 if a byte at `first` is not `second`."""
    FLOAT16 = 2
    """This and the rest read the largest gap between `first` and the float64 at `second`."""
    BFLOAT16 = 3
    FLOAT32 = 4
    FLOAT64 = 5
    FLOAT8_E4M3FN = 6
    FLOAT8_E5M2 = 7


class Job(NamedTuple):
    kind: Kind
    first: int
    second: int
    size: int
    """In bytes, or for a gap in elements."""
    ulp_of_one: float = 0.0
    smallest_step: float = 0.0
    margin: float = 0.0
    """A gap's unit is what the output's rounding is allowed, plus this share of the right value."""


class DeviceChecker(Protocol):
    def read(self, jobs: Sequence[Job]) -> list[float]:
        """Waits for the device, and returns a reading for each job."""


_FORMATS = {getattr(torch, name): (Kind[name.upper()], limits) for name, limits in FLOATS.items()}


def gap_job(got: torch.Tensor, want: torch.Tensor, margin: float) -> Job | None:
    """Returns None if a device checker cannot compare them. The caller keeps both alive."""
    alike = got.shape == want.shape and got.device == want.device
    dense = got.is_contiguous() and want.is_contiguous()
    if not (alike and dense and got.dtype in _FORMATS and want.dtype is torch.float64):
        return None
    kind, limits = _FORMATS[got.dtype]
    ulps = limits.output_ulps
    unit = ulps * 2 * limits.roundoff, ulps * limits.smallest_step, margin
    return Job(kind, got.data_ptr(), want.data_ptr(), got.numel(), *unit)
