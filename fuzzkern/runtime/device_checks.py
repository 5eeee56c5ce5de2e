"""Questions about device memory, which the gauge answers all at once."""

from __future__ import annotations

import functools
import sys
import traceback
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import torch

from fuzzkern.model.dtypes import FLOATS

if TYPE_CHECKING:
    from fuzzkern.backends.triton.device_checker import DeviceChecker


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


_FORMATS = {getattr(torch, name): (Kind[name.upper()], limits) for name, limits in FLOATS.items()}


def gap_job(got: torch.Tensor, want: torch.Tensor, margin: float) -> Job | None:
    """None for a pair that the gauge cannot read. The caller keeps both tensors alive."""
    alike = got.shape == want.shape and got.device == want.device
    dense = got.is_contiguous() and want.is_contiguous()
    if not (alike and dense and got.dtype in _FORMATS and want.dtype is torch.float64):
        return None
    kind, limits = _FORMATS[got.dtype]
    ulps = limits.output_ulps
    unit = ulps * 2 * limits.roundoff, ulps * limits.smallest_step, margin
    return Job(kind, got.data_ptr(), want.data_ptr(), got.numel(), *unit)


@functools.cache
def gauge_for(device: str) -> DeviceChecker | None:
    """None where torch operators make the checks: on a CPU, or if Triton cannot compile."""
    if device == "cpu":
        return None
    try:
        from fuzzkern.backends.triton.device_checker import DeviceChecker

        return DeviceChecker(device)
    except torch.OutOfMemoryError:
        raise  # There may be room at the next case, and an answer of None would be kept for good.
    except Exception:  # No check is lost: the same ones are made with several waits for the device.
        traceback.print_exc()
        print(f"fuzzkern: checking {device} with torch operators, which is slower", file=sys.stderr)
        return None
