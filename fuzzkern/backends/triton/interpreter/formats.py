"""How the interpreter holds each dtype, and how a GPU converts between them.

numpy has no bfloat16 or float8. They are held as float32 and rounded after every operation;
their own bit patterns appear only in memory and in bitcasts. Pointers are held as int64.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from fuzzkern.backends.triton.interpreter.bounds import Argument
from fuzzkern.model.trace import Unrunnable


class Handle:
    """A block of values, or a scalar as a block of shape (1,). Its data is never written to."""

    __slots__ = ("data", "dtype", "origin")

    def __init__(self, data: np.ndarray, dtype: Any, origin: Argument | None = None) -> None:
        self.data = data
        self.dtype = dtype
        self.origin = origin
        """For a pointer, the argument that it was derived from."""


class _Float(NamedTuple):
    mantissa: int
    min_exponent: int
    largest: float


_FLOATS = {
    "fp8e4nv": _Float(3, -6, 448.0),
    "fp8e5": _Float(2, -14, 57344.0),
    "fp16": _Float(10, -14, 65504.0),
    "bf16": _Float(7, -126, (2 - 2**-7) * 2.0**127),
    "fp32": _Float(23, -126, (2 - 2**-23) * 2.0**127),
}
_EMULATED: dict[str, np.dtype] = {
    "bf16": np.dtype("uint16"),
    "fp8e4nv": np.dtype("uint8"),
    "fp8e5": np.dtype("uint8"),
}
_HELD: dict[str, np.dtype] = {
    "int1": np.dtype(bool),
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(_EMULATED, np.dtype("float32")),
}
_POINTER = np.dtype("int64")


def held_as(dtype: Any) -> np.dtype:
    held = _HELD.get(dtype.name)
    if held is not None:
        return held
    if dtype.is_ptr():
        return _POINTER
    raise Unrunnable(f"the interpreter has no {dtype}")


def stored_as(dtype: Any) -> np.dtype:
    return _EMULATED[dtype.name] if dtype.name in _EMULATED else held_as(dtype)


def smallest_normal(dtype: Any) -> float:
    return 2.0 ** _FLOATS[dtype.name].min_exponent


def encode(data: np.ndarray, dtype: Any) -> np.ndarray:
    """Values of `dtype` as they lie in memory."""
    if dtype.name not in _EMULATED:
        return data
    if dtype.name == "bf16":
        return (data.view(np.uint32) >> 16).astype(np.uint16)
    # The codes of non-negative values ascend, and NaN sorts last.
    codes = np.searchsorted(_float8_values(dtype.name)[:128], np.abs(data))
    return (np.where(np.isnan(data), 0x7F, codes) | (np.signbit(data) << 7)).astype(np.uint8)


def decode(stored: np.ndarray, dtype: Any) -> np.ndarray:
    if dtype.name not in _EMULATED:
        return stored
    if dtype.name == "bf16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return _float8_values(dtype.name)[stored]


def rounded(data: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest values of `dtype`, ties to even."""
    if dtype.name not in _EMULATED:
        return data.astype(held_as(dtype), copy=False)
    if dtype.name == "bf16" and data.dtype == np.float32:
        bits = data.view(np.uint32)
        nearest = (bits + (((bits >> 16) & 1) + 0x7FFF)) & 0xFFFF0000
        return np.where(np.isnan(data), np.float32("nan"), nearest.view(np.float32))
    spec = _FLOATS[dtype.name]
    values = _quantised(data, spec, np.rint)
    if dtype.is_fp8():
        values = values.clip(-spec.largest, spec.largest)  # The GPU's conversion saturates.
    return values.astype(np.float32)


def rounded_toward_zero(data: np.ndarray, dtype: Any) -> np.ndarray:
    held = held_as(dtype)
    spec = _FLOATS[dtype.name]
    values = _quantised(data, spec, np.trunc).clip(-spec.largest, spec.largest)
    keeps_infinity = dtype.name != "fp8e4nv"
    return np.where(np.isinf(data) & keeps_infinity, data, values).astype(held)


def saturated_integer(data: np.ndarray, held: np.dtype) -> np.ndarray:
    """Floats to integers as PTX's `cvt.rzi` does it."""
    if held.itemsize == 1:  # There are no 8-bit registers.
        return saturated_integer(data, np.dtype("int16")).astype(held)
    limits = np.iinfo(held)
    wide = data.astype(np.float64)
    result = wide.astype(held)
    result[wide <= limits.min] = limits.min
    result[wide >= limits.max] = limits.max
    top_bit = limits.min or limits.max // 2 + 1
    result[np.isnan(wide)] = top_bit if 8 in (held.itemsize, data.itemsize) else 0
    return result


def convert(value: Handle, dtype: Any) -> Handle:
    """The cast that `.to(dtype)` makes, for any pair of number types."""
    held = held_as(dtype)
    if held.kind in "iu" and value.data.dtype.kind == "f":
        return Handle(saturated_integer(value.data, held), dtype)
    if (value.dtype.name, dtype.name) == ("fp8e5", "bf16"):
        # Triton moves the fields and rescales, so that Inf and NaN become 65,536 to 114,688.
        moved = ((value.data.view(np.uint32) & 0x80600000) | 0x47800000).view(np.float32)
        return Handle(np.where(np.isfinite(value.data), value.data, moved), dtype)
    return Handle(rounded(value.data, dtype), dtype)


def _quantised(data: np.ndarray, spec: _Float, to_integer: np.ufunc) -> np.ndarray:
    wide = data.astype(np.float64)
    exponent = np.maximum(np.frexp(wide)[1] - 1, spec.min_exponent)
    step = np.ldexp(1.0, exponent - spec.mantissa)
    return to_integer(wide / step) * step


@functools.cache
def _float8_values(name: str) -> np.ndarray:
    codes = np.arange(256, dtype=np.uint16)
    if name == "fp8e5":
        return (codes << 8).view(np.float16).astype(np.float32)
    # Moved into float16's fields, the exponent's bias is 8 too large.
    values = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    values[[0x7F, 0xFF]] = np.nan, -np.nan
    return values
