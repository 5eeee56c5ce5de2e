"""The formats of quantised tensors, and the ways to pack 4-bit codes."""

from __future__ import annotations

from typing import NamedTuple

from fuzzkern.errors import HarnessError
from fuzzkern.model.names import unknown

E2M1, E8M0 = "e2m1", "e8m0"
E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""What the low three bits of an FP4 code stand for. The fourth is the sign."""
E8M0_BIAS = 127
"""An MX scale is 2^(byte - 127), and the byte 255 is NaN."""


class CodeFormat(NamedTuple):
    element: str
    """The codes' type: a dtype, "int4", "uint4" or "e2m1"."""
    low: float
    high: float
    spread: float
    """The standard deviation of ordinary codes, which makes them fill the range."""
    zero: int = 0
    """The code for 0 where there are no zero points."""
    block: int | None = None
    """This and `scale`, the type of the scales, are set where the format fixes them."""
    scale: str | None = None

    @property
    def is_packed(self) -> bool:
        return self.element in ("int4", "uint4", E2M1)

    @property
    def is_integer(self) -> bool:
        return "int" in self.element


_E4M3 = CodeFormat("float8_e4m3fn", -448, 448, 2**7)
_E5M2 = CodeFormat("float8_e5m2", -57344, 57344, 2**14)
_FP4 = CodeFormat(E2M1, -6, 6, 2)
FORMATS = {
    "float8_e4m3fn": _E4M3,
    "float8_e5m2": _E5M2,
    "int8": CodeFormat("int8", -128, 127, 64),
    "uint8": CodeFormat("uint8", 0, 255, 64, zero=128),
    "int4": CodeFormat("int4", -8, 7, 4),
    "uint4": CodeFormat("uint4", 0, 15, 4, zero=8),
    "mxfp8": _E4M3._replace(block=32, scale=E8M0),
    "mxfp8_e5m2": _E5M2._replace(block=32, scale=E8M0),
    "mxfp4": _FP4._replace(block=32, scale=E8M0),
    "nvfp4": _FP4._replace(block=16, scale="float8_e4m3fn"),
}
_CODES_IN = {"uint8": 2, "int8": 2, "int32": 8}
_AWQ = (0, 2, 4, 6, 1, 3, 5, 7)


class Packing(NamedTuple):
    """How consecutive 4-bit codes along one axis share a word."""

    dtype: str
    axis: int
    """Negative: it counts from the end."""
    order: tuple[int, ...]
    """For each nibble of the word, lowest first, which of those codes it holds."""

    def shape(self, unpacked: tuple[str, ...]) -> tuple[str, ...]:
        axes = list(unpacked)
        axes[self.axis] = f"({axes[self.axis]})//{len(self.order)}"
        return tuple(axes)

    def remainder(self, unpacked: tuple[str, ...]) -> str:
        """A size that is 0 if the codes fill whole words."""
        return f"({unpacked[self.axis]})%{len(self.order)}"


def packing(dtype: str, axis: object, order: object, rank: int) -> Packing:
    """Checks the `pack`, `pack_axis` and `order` of a declaration."""
    if dtype not in _CODES_IN:
        raise HarnessError(f"pack must be one of {', '.join(_CODES_IN)}, not {dtype}")
    if type(axis) is not int or not -rank <= axis < rank:
        raise HarnessError(f"pack_axis={axis!r} is no axis of a tensor with {rank} dims")
    plain = tuple(range(_CODES_IN[dtype]))
    named = {"low first": plain, "high first": plain[::-1], "awq": _AWQ}
    if not isinstance(order, str) or order not in named:
        raise HarnessError(unknown("order", order, named))
    if len(named[order]) != len(plain):
        raise HarnessError(f'order={order!r} needs pack="int32"')
    return Packing(dtype, axis % rank - rank, named[order])
