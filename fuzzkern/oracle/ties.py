"""Lets a quantiser's integer code be either neighbour at a rounding tie, and nothing else."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuzzkern.oracle.noise import MARGIN, Arithmetic, Noise, Style
from fuzzkern.oracle.operators import is_float, name_of
from fuzzkern.oracle.rounding import Rounding


class TiesOneWay(Rounding):
    """Makes `round` take every exact tie up or down, and not to even. It adds no noise.

    Noise cannot do this: with a power of two for its scale, a quantiser's arithmetic is exact.
    """

    def __init__(self, direction: int) -> None:
        super().__init__(Arithmetic(), Noise(Style(gain=0), 0), "float64")
        self._direction = direction

    def _with_noise(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if name_of(func) == "round" and is_float(args[0]) and not kwargs.get("decimals"):
            values = args[0]
            moved = values.where(values.frac().abs() != 0.5, values + self._direction / 2)
            args = (values.copy_(moved) if func._opname.endswith("_") else moved, *args[1:])
        return super()._with_noise(func, args, kwargs)


def holds_codes(result: torch.Tensor) -> bool:
    """Whether its dtype is one for quantised values, single or packed."""
    inexact = result.is_floating_point() or result.is_complex()
    return not inexact and result.dtype is not torch.bool and result.element_size() <= 4


def integer_deviation(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """A witness's deviation in an integer result. Where it differs any value passes, as an index
    or a packed word has no neighbours. But a byte that moved by one may move only by one."""
    deviation = torch.where(got == want, 0.0, math.inf)
    if want.dtype not in (torch.int8, torch.uint8):
        return deviation
    return deviation.masked_fill((got.int() - want.int()).abs() == 1, 1 / MARGIN)
