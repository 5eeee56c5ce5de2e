"""Builds a tensor from its recipe, within what the harness declares."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import ArrayInput, holds
from fuzzkern.inputs.base import HarnessFunctionRaised, Operand
from fuzzkern.inputs.patterns import pattern
from fuzzkern.model.case import Mark, Recipe, Values
from fuzzkern.model.dtypes import FLOATS, INTEGERS
from fuzzkern.model.trace import Unrunnable

_INTEGER_SCALE = 4
"""Unit-sized values would round to little more than -1, 0 and 1."""
_FLOAT8_NAN = 0x7F
_FEW_ELEMENTS = 2**13
"""So few are built sooner on the host, with one copy in place of a dozen launches."""


def tensor(
    recipe: Recipe, spec: ArrayInput, dtype: str, shape: tuple[int, ...], seed: int, device: str
) -> Operand:
    """Draws, transforms and rounds the values. Raises Unrunnable if they break `spec.finite`."""
    if device != "cpu" and spec.transform is None and math.prod(shape) <= _FEW_ELEMENTS:
        made = tensor(recipe, spec, dtype, shape, seed, "cpu")
        return replace(made, values=made.values.to(device, non_blocking=True))
    strides, offset = spec.placement(recipe.layout, shape, dtype)
    distinct = distinct_shape(strides, shape, recipe.values)
    values = tensor_values(recipe.values, spec, dtype, distinct, seed, device).expand(shape)
    if spec.transform is not None:
        values = transformed(values, spec)
        first = values[tuple(slice(size) for size in distinct)]
        if distinct != shape and not values.allclose(first.expand(shape), 0, 0, equal_nan=True):
            strides, _ = spec.placement(replace(recipe.layout, broadcast=()), shape, dtype)
    may_be_nan = bool(recipe.values.marks or spec.transform)
    values = rounded(values, dtype, recipe.values.bits, may_be_nan)
    if spec.transform is not None and spec.finite and not is_declared(values, spec).all():
        raise Unrunnable("the transform gave NaN or Inf for a finite input")
    return Operand(values, strides, offset)


def is_declared(values: torch.Tensor, spec: ArrayInput) -> torch.Tensor:
    """True at the elements that are finite, or one of the spec's special values."""
    wide = values.double()
    valid = wide.isfinite()
    for special in spec.special:
        valid |= wide.isnan() if special == "nan" else wide == float(special)
    return valid


def transformed(values: torch.Tensor, spec: ArrayInput) -> torch.Tensor:
    assert spec.transform is not None
    given = values.clone(memory_format=torch.contiguous_format)
    try:
        result = spec.transform(given)
    except Exception as error:
        raise HarnessFunctionRaised("transform") from error
    if not isinstance(result, torch.Tensor) or result.shape != values.shape:
        raise HarnessError("a transform must return a tensor of the shape that it was given")
    return result.double()


def distinct_shape(
    strides: tuple[int, ...], shape: tuple[int, ...], values: Values
) -> tuple[int, ...]:
    """The shape without the axes along which the values repeat."""
    if all(strides) and not values.tied:
        return shape
    last = len(shape) - 1
    repeats = [not stride or last - at in values.tied for at, stride in enumerate(strides)]
    return tuple(min(size, 1) if tied else size for size, tied in zip(shape, repeats, strict=True))


def tensor_values(
    recipe: Values, spec: ArrayInput, dtype: str, shape: tuple[int, ...], seed: int, device: str
) -> torch.Tensor:
    """The values in float64, not yet transformed or rounded to `dtype`."""
    values = pattern(recipe.pattern, shape, seed, recipe.axis, device)
    scale = recipe.scale * (1 if dtype in FLOATS else _INTEGER_SCALE)
    if scale != 1:
        values = values * scale
    if recipe.shift:
        values = values + recipe.shift
    if recipe != Values() or spec.range or dtype in INTEGERS:
        values = within_range(values, spec, dtype)
    write_marks(values, recipe.marks, spec, dtype)
    return values


def within_range(values: torch.Tensor, spec: ArrayInput, dtype: str) -> torch.Tensor:
    """New values that lie in the declared range, and in the dtype's."""
    low, high = _bounds(spec.range, dtype)
    if spec.range or dtype in INTEGERS:
        values = _folded(values, low, high)
    return values.clamp(low, high)


def write_marks(values: torch.Tensor, marks: Iterable[Mark], spec: ArrayInput, dtype: str) -> None:
    """Writes those that the spec allows. A finite one is first brought into its range."""
    low, high = _bounds(spec.range, dtype)
    for mark in marks:
        value = float(mark.value)
        if math.isfinite(value):
            write_mark(values, mark, min(max(value, low), high))
        elif dtype in FLOATS and spec.admits(value) and (holds(dtype, value) or not spec.special):
            write_mark(values, mark, value)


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


def write_mark(values: torch.Tensor, mark: Mark, value: float) -> None:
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
