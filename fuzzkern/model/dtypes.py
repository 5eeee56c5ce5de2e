"""Dtypes by name, with the facts about them that are needed without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuzzkern.errors import HarnessError

_FLOAT8_BITS = 4
_EARLIER_ROUNDINGS = 2.0**-6
"""Four roundings to bfloat16, which a value may go through before it is cast to float8."""


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    bits: int
    """Significant bits, the hidden one included."""
    largest: float
    smallest_normal: float
    has_infinity: bool = True

    @property
    def is_float8(self) -> bool:
        return self.bits <= _FLOAT8_BITS

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits

    @property
    def smallest_step(self) -> float:
        return self.smallest_normal * 2.0 ** (1 - self.bits)

    @property
    def output_ulps(self) -> float:
        """How far an output may be from the right value. A whole ulp of float8 is 12% or 25%,
        enough to hide truncation or a wrong scale, so float8 has to be rounded to nearest."""
        return 0.5 + _EARLIER_ROUNDINGS / (2 * self.roundoff) if self.is_float8 else 1.0

    def rounded_down(self, number: float) -> float:
        """The nearest finite value that is not above `number`, if there is one."""
        number = min(max(number, -self.largest), self.largest)
        step = max(2.0 ** (math.frexp(number)[1] - self.bits), self.smallest_step)
        return math.floor(number / step) * step + 0.0


FLOATS = {
    "float64": Format(53, 1.7976931348623157e308, 2.0**-1022),
    "float32": Format(24, (2 - 2.0**-23) * 2.0**127, 2.0**-126),
    "float16": Format(11, 65504.0, 2.0**-14),
    "bfloat16": Format(8, (2 - 2.0**-7) * 2.0**127, 2.0**-126),
    "float8_e4m3fn": Format(4, 448.0, 2.0**-6, has_infinity=False),
    "float8_e5m2": Format(3, 57344.0, 2.0**-14),
}
INTEGERS = {
    "bool": (0, 1),
    "uint8": (0, 2**8 - 1),
    "int8": (-(2**7), 2**7 - 1),
    "int16": (-(2**15), 2**15 - 1),
    "int32": (-(2**31), 2**31 - 1),
    # Values pass through float64, which counts exactly up to here.
    "int64": (-(2**53), 2**53),
}
FLOAT8_ACCUMULATION = "float8 accumulation"
"""The `precision` of a float8 matrix product that stays in Hopper's 14-bit accumulator."""
DEFAULT_DTYPES = ("float32", "float16", "bfloat16")
_ALIASES = {
    **{"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"},
    **{"double": "float64", "float": "float32", "half": "float16", "long": "int64"},
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a dtype given as a name or as a torch dtype."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name.startswith(("float8", "fp8", "float4")) and name not in FLOATS:
        raise HarnessError(
            f"the dtype {name} is not supported: of the floats under 16 bits, only float8_e4m3fn"
            " and float8_e5m2 are. Declare MX and NVFP4 tensors with fk.quantised, and pass"
            " others as uint8"
        )
    if name not in FLOATS and name not in INTEGERS:
        raise HarnessError(f"unknown dtype {dtype!r}; use one of {', '.join([*FLOATS, *INTEGERS])}")
    return name


def is_float8(dtype: object) -> bool:
    """Whether a name or a torch dtype is one of the two float8 formats."""
    name = str(dtype).removeprefix("torch.")
    return name in FLOATS and FLOATS[name].is_float8


def storable(number: float, dtype: str) -> float:
    """`number`, except that a format without Inf has its largest value in place of Inf."""
    if math.isinf(number) and dtype in FLOATS and not FLOATS[dtype].has_infinity:
        return math.copysign(FLOATS[dtype].largest, number)
    return number


def is_narrow(name: str) -> bool:
    """Whether this is a floating dtype with fewer bits than float32."""
    return name in FLOATS and FLOATS[name].bits < FLOATS["float32"].bits
