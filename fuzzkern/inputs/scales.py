"""`fk.scales`, `fk.zero_points` and `fk.global_scale`: the other parts of a quantised tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.inputs.array import layout_fields
from fuzzkern.inputs.base import BuildContext, Declaration, Operand, interval
from fuzzkern.inputs.code_formats import E8M0, FORMATS
from fuzzkern.inputs.function import needs_of
from fuzzkern.inputs.quantised import (
    GLOBAL_SCALE,
    SCALES,
    ZERO_POINTS,
    PartInput,
    QuantisedInput,
    parts_of,
)
from fuzzkern.model.dtypes import FLOATS, INTEGERS, dtype_name
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import evaluate, split_shape

_SMALLEST, _LARGEST = 2.0**-8, 2.0**6
"""The default range of scales, in units of the scale that gives values of size 1."""
_UNDER_GLOBAL_SCALE = 2.0**7
"""The size of float8 block scales that a global scale has spread over their range."""


@dataclass(frozen=True, kw_only=True)
class _BlockInput(PartInput):
    """One number for each block. Most of its fields are set by `linked`."""

    given_shape: tuple[str, ...] | None = None
    given_dtype: str | None = None
    grid: tuple[str, ...] = ()

    def owner(self, name: str, declaration: Declaration) -> QuantisedInput:
        if self.of not in declaration.inputs:
            raise HarnessError(
                f"input {name!r} belongs to an {unknown('input', self.of, declaration.inputs)}"
            )
        if not isinstance(owner := declaration.inputs[self.of], QuantisedInput):
            raise HarnessError(f"input {name!r} belongs to {self.of!r}, which is no fk.quantised")
        return owner

    def shaped(self, grid: tuple[str, ...], per_tensor: bool) -> Any:
        shape = (() if per_tensor else grid) if self.given_shape is None else self.given_shape
        return replace(self, shape=shape, unpacked=shape, grid=grid)

    def interpreted(self, operand: Operand, context: BuildContext) -> Operand:
        held = operand.values.numel() * (len(self.packing.order) if self.packing else 1)
        grid = [evaluate(count, context.case.dims) for count in self.grid]
        if held != math.prod(grid):
            raise HarnessError(
                f"input {context.name!r} has the shape {list(operand.values.shape)}, but"
                f" {self.of!r} has {' x '.join(map(str, grid)) or 1} blocks"
            )
        return operand


@dataclass(frozen=True, kw_only=True)
class ScalesInput(_BlockInput):
    tag = SCALES

    given_range: tuple[float, float] | None = None

    def linked(self, name: str, declaration: Declaration) -> PartInput:
        owner = self.owner(name, declaration)
        codes = FORMATS[owner.format]
        stored = "uint8" if codes.scale == E8M0 else codes.scale
        if stored and self.given_dtype not in (None, stored):
            raise HarnessError(f"input {name!r} must be {stored}, as the scales of {owner.format}")
        if not stored and self.given_dtype in INTEGERS:
            raise HarnessError(f"input {name!r} needs a floating dtype, not {self.given_dtype}")
        under_global = codes.scale in FLOATS and GLOBAL_SCALE in parts_of(self.of, declaration)
        usual = _UNDER_GLOBAL_SCALE if under_global else 1 / codes.spread
        spec = self.shaped(owner.grid, not any(owner.blocks)).sized(usual, codes.scale)
        return replace(spec, dtype=stored) if stored else spec

    def sized(self, usual: float, element: str | None = None) -> Any:
        """With positive values of about this size: the magnitudes of normal ones."""
        element = element or self.given_dtype or "float32"
        limits = FLOATS.get("float16" if element == "dtype" else element, FLOATS["float32"])
        least = max(usual * _SMALLEST, limits.smallest_normal)
        low, high = self.given_range or (least, min(usual * _LARGEST, limits.largest))
        if element == E8M0:
            low, high = 2.0 ** math.ceil(math.log2(max(low, 2.0**-127))), min(high, 2.0**127)
            if low > high:
                raise HarnessError(f"range={self.given_range} holds no power of two for e8m0")
        dtype = None if element == "dtype" else element
        spread = min(max(usual, 4 * low), high / 2)
        return replace(self, dtype=dtype, element=dtype, range=(low, high), spread=spread)


@dataclass(frozen=True, kw_only=True)
class GlobalScaleInput(ScalesInput):
    tag = GLOBAL_SCALE

    def linked(self, name: str, declaration: Declaration) -> PartInput:
        codes = FORMATS[self.owner(name, declaration).format]
        usual = 1 / (codes.spread * _UNDER_GLOBAL_SCALE) if codes.scale in FLOATS else 1.0
        return self.shaped((), per_tensor=True).sized(usual)


@dataclass(frozen=True, kw_only=True)
class ZeroPointsInput(_BlockInput):
    tag = ZERO_POINTS

    pack_axis: int | None = None

    def linked(self, name: str, declaration: Declaration) -> PartInput:
        owner = self.owner(name, declaration)
        codes = FORMATS[owner.format]
        if not codes.is_integer:
            raise HarnessError(f"input {name!r}: {owner.format} has no zero points")
        dtype = self.given_dtype or ("uint8" if codes.zero else "int8")
        least, most = INTEGERS.get(dtype, (-math.inf, math.inf))
        if codes.low < least or codes.high > most:
            raise HarnessError(f"input {name!r}: {dtype} cannot hold {owner.format} zero points")
        spec = replace(
            self.shaped(owner.grid, not any(owner.blocks)),
            dtype=None if dtype == "dtype" else dtype,
            element=codes.element,
            range=(codes.low, codes.high),
            mean=codes.zero,
            spread=codes.spread,
        )
        if self.pack_axis is None:
            return spec
        rank = len(spec.shape)
        if not (owner.packing and -rank <= self.pack_axis < rank):
            raise HarnessError(f"input {name!r}: pack_axis needs 4-bit codes, and one of its axes")
        words = owner.packing._replace(axis=self.pack_axis % rank - rank)
        return replace(spec, shape=words.shape(spec.unpacked), dtype=words.dtype, packing=words)


def scales(
    of: str,
    dtype: object = None,
    shape: str | None = None,
    range: tuple[float, float] | None = None,
    *,
    contiguous: bool = False,
    align: int | None = None,
    column_major: bool = False,
    dead: Callable[..., Any] | None = None,
) -> ScalesInput:
    """The scales of the quantised input `of`: one for each block, perhaps viewed as `shape`.

    They are float32 unless the format or `dtype` says otherwise. "dtype" is the working dtype.
    """
    return ScalesInput(
        **_fields(of, dtype, shape, contiguous, align, column_major, dead),
        given_range=_positive(range),
    )


def global_scale(
    of: str, shape: str | None = None, range: tuple[float, float] | None = None
) -> GlobalScaleInput:
    """One more float32 factor for the whole of the quantised input `of`, as NVFP4 has."""
    return GlobalScaleInput(**_fields(of, None, shape, True), given_range=_positive(range))


def zero_points(
    of: str,
    dtype: object = None,
    shape: str | None = None,
    *,
    pack_axis: int | None = None,
    contiguous: bool = False,
    align: int | None = None,
    column_major: bool = False,
    dead: Callable[..., Any] | None = None,
) -> ZeroPointsInput:
    """For each block of the quantised input `of`, the code that stands for 0.

    With `pack_axis` they are packed along that axis, into the same kind of word as the codes.
    """
    if pack_axis is not None and (type(pack_axis) is not int or dtype is not None):
        raise HarnessError("pack_axis must be an integer, and leaves no choice of dtype")
    fields = _fields(of, dtype, shape, contiguous, align, column_major, dead)
    return ZeroPointsInput(**fields, pack_axis=pack_axis)


def _fields(
    of: str,
    dtype: object,
    shape: str | None,
    contiguous: bool,
    align: int | None = None,
    column_major: bool = False,
    dead: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    if not isinstance(of, str):
        raise HarnessError(f"give the name of an fk.quantised input, not a {type(of).__name__}")
    if not isinstance(contiguous, bool):
        raise HarnessError(f"contiguous must be True or False here, not {contiguous!r}")
    return {
        "shape": (),
        "of": of,
        "given_dtype": dtype if dtype in (None, "dtype") else dtype_name(dtype),
        "given_shape": None if shape is None else split_shape(shape),
        **layout_fields((), contiguous, align),
        "column_major": column_major,
        "dead": dead,
        "has_dead": dead is not None,
        "needs": () if dead is None else needs_of(dead, "dead"),
    }


def _positive(given: object) -> tuple[float, float] | None:
    if given is None:
        return None
    low, high = interval("range", given)
    if low < 0 or not 0 < high < math.inf:
        raise HarnessError(f"the range of scales must be finite and not negative, not {given!r}")
    return low, high
