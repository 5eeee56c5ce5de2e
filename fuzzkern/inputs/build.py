"""Builds a tensor's values from its recipe, within what the harness declares."""

from __future__ import annotations

import math
from functools import cache

import torch

from fuzzkern.inputs.declarations import IndexInput, TensorInput
from fuzzkern.inputs.patterns import pattern
from fuzzkern.model.case import Mark, Values
from fuzzkern.model.dtypes import FLOATS, INTEGERS

_INTEGER_SCALE = 4
"""Unit-sized values would round to little more than -1, 0 and 1."""
_FLOAT8_NAN = 0x7F


def tensor_values(
    recipe: Values, spec: TensorInput, dtype: str, shape: tuple[int, ...], seed: int, device: str
) -> torch.Tensor:
    """In float64, not yet transformed or rounded to `dtype`."""
    values = pattern(recipe.pattern, shape, seed, recipe.axis, device)
    scale = recipe.scale * (1 if dtype in FLOATS else _INTEGER_SCALE)
    if scale != 1:
        values = values * scale
    if recipe.shift:
        values = values + recipe.shift
    low, high = _bounds(spec.range, dtype)
    if spec.range or dtype in INTEGERS:
        values = _folded(values, low, high)
    if recipe != Values() or spec.range or dtype in INTEGERS:
        values = values.clamp(low, high)
    for mark in recipe.marks:
        value = float(mark.value)
        if math.isfinite(value):
            _write(values, mark, min(max(value, low), high))
        elif dtype in FLOATS and spec.admits(value):
            _write(values, mark, value)
    return values


def rounded(values: torch.Tensor, dtype: str, bits: int | None, may_be_nan: bool) -> torch.Tensor:
    if dtype in INTEGERS:
        return values.round().to(getattr(torch, dtype))
    if bits is not None:
        values = (values.contiguous().view(torch.int64) & -(1 << 53 - bits)).view(torch.float64)
    # By way of float32, since devices differ in whether they round once or twice.
    if dtype == "float64":
        return values
    limits, single = FLOATS[dtype], values.float()
    if not limits.has_infinity:  # torch's cast of an overflow is NaN in some releases.
        single = single.clamp(-limits.largest, limits.largest)
    values = single.to(getattr(torch, dtype))
    if not may_be_nan:
        return values
    # Devices also differ in the NaN that a cast gives, but not in the one that they write.
    if limits.is_float8:
        return values.view(torch.uint8).masked_fill(single.isnan(), _FLOAT8_NAN).view(values.dtype)
    return values.masked_fill(values != values, math.nan)


def index_values(
    recipe: Values, spec: IndexInput, below: int, shape: tuple[int, ...], seed: int, device: str
) -> torch.Tensor:
    if recipe.pattern == "ramp":
        values = pattern("ramp", shape, seed, recipe.axis, device) * 64 - 1
    elif recipe.pattern == "constant":
        values = pattern("constant", shape, seed, 0, device) * seed
    else:
        distinct = 3 if recipe.pattern == "integers" else below
        values = pattern("uniform", shape, seed, 0, device) * distinct
    values = values.long() % max(below, 1)
    for mark in recipe.marks:
        value = int(float(mark.value))
        _write(values, mark, value if value in spec.also else min(max(value, 0), below - 1))
    return values.to(getattr(torch, spec.dtype))


def _write(values: torch.Tensor, mark: Mark, value: float) -> None:
    if values.numel():
        values[mark.slices(values.shape)] = value


def _folded(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    """Mirrors values into the range. Clamping would put most of them on its edge."""
    values = torch.where(values > high, 2 * high - values, values)
    values = torch.where(values < low, 2 * low - values, values)
    if low == high:
        return values
    return torch.where(values > high, low + torch.fmod(values - low, high - low), values)


@cache
def _bounds(declared: tuple[float, float] | None, dtype: str) -> tuple[float, float]:
    """The range, pulled in to values that the dtype holds, so that rounding stays inside it."""
    low, high = declared or (-math.inf, math.inf)
    if dtype in INTEGERS:
        least, most = INTEGERS[dtype]
        return math.ceil(max(low, least)), math.floor(min(high, most))
    at_most = FLOATS[dtype].rounded_down
    return min(0.0 - at_most(-low), at_most(high)), at_most(high)
