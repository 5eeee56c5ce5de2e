"""Runs a reference so that 0 / 0 is 0, to find the results for which it has no answer."""

from __future__ import annotations

from typing import Any

import torch

from fuzzkern.oracle.noise import Arithmetic, Noise, Style
from fuzzkern.oracle.operators import is_float, name_of
from fuzzkern.oracle.rounding import Rounding

_ALMOST_ZERO = 2.0**-400
_DIVISORS = {"div": 1, "reciprocal": 0, "rsqrt": 0}
"""With the divisor's position. `x * (1 / scale)` is 0 / 0 too, if both are zero."""


class DefinedQuotients(Rounding):
    """Replaces each zero divisor by a tiny one. It adds no noise: it is a `Rounding` so as to see
    the divisions inside fused operators."""

    def __init__(self) -> None:
        super().__init__(Arithmetic(), Noise(Style(gain=0), 0), "float64")

    def _with_noise(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = name_of(func)
        position = _DIVISORS.get(name)
        if name == "pow" and isinstance(args[1], int | float) and args[1] < 0:
            position = 0
        if position is not None and not kwargs.get("rounding_mode"):
            divisor = _nonzero(args[position])
            if position == 0 and func._opname.endswith("_"):
                divisor = args[0].copy_(divisor)
            args = (*args[:position], divisor, *args[position + 1 :])
        result = super()._with_noise(func, args, kwargs)
        return result.zero_() if name == "mean" and not args[0].numel() else result


def _nonzero(divisor: Any) -> Any:
    if not isinstance(divisor, torch.Tensor):
        return divisor or _ALMOST_ZERO
    values = divisor if is_float(divisor) or divisor.is_complex() else divisor.double()
    return values.masked_fill(values == 0, _ALMOST_ZERO)
