"""Dtypes by name, with the facts about them that are needed without torch."""

from __future__ import annotations

from dataclasses import dataclass

from fuzzkern.errors import HarnessError


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    bits: int
    """Significant bits, the hidden one included."""
    largest: float
    smallest_normal: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.bits

    @property
    def smallest_step(self) -> float:
        return self.smallest_normal * 2.0 ** (1 - self.bits)


FLOATS = {
    "float64": Format(53, 1.7976931348623157e308, 2.0**-1022),
    "float32": Format(24, (2 - 2.0**-23) * 2.0**127, 2.0**-126),
    "float16": Format(11, 65504.0, 2.0**-14),
    "bfloat16": Format(8, (2 - 2.0**-7) * 2.0**127, 2.0**-126),
    "float8_e4m3fn": Format(4, 448.0, 2.0**-6),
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
DEFAULT_DTYPES = ("float32", "float16", "bfloat16")
_ALIASES = {
    **{"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"},
    **{"double": "float64", "float": "float32", "half": "float16", "long": "int64"},
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a dtype given as a name or as a torch dtype."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in FLOATS and name not in INTEGERS:
        raise HarnessError(f"unknown dtype {dtype!r}; use one of {', '.join([*FLOATS, *INTEGERS])}")
    return name


def is_narrow(name: str) -> bool:
    """Whether this is a floating dtype with fewer bits than float32."""
    return name in FLOATS and FLOATS[name].bits < FLOATS["float32"].bits
