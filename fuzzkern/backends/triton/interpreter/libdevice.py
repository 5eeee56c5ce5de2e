"""CUDA's libdevice in numpy. Triton's own wrappers check the types and pick the symbol."""

from __future__ import annotations

import functools
import math
import re
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from fuzzkern.backends.triton.interpreter.formats import saturated_integer
from fuzzkern.model.trace import Unrunnable

Function = Callable[..., np.ndarray]


def call(symbol: str, args: list[np.ndarray], result: np.dtype) -> np.ndarray:
    name = symbol.removeprefix("__nv_")
    if "_as_" in name:
        return args[0].view(result)
    if conversion := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_r([nzdu])", name):
        return saturated_integer(_TO_INTEGER[conversion[1]](args[0]), result)
    data = _lookup(name)(*args)
    if data.dtype.kind == "f" and result.kind in "iu":
        return saturated_integer(data, result)
    return data.astype(result, copy=False)


def high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def erf(x: np.ndarray) -> np.ndarray:
    return _each(math.erf)(x)


@functools.cache
def _lookup(name: str) -> Function:
    """Symbols add `fast_`, `_rn` or a letter for the type to the name of the C function."""
    plain = name.removeprefix("fast_").removesuffix("_rn")
    for stem in (plain, re.sub("(f|d|ll)$", "", plain), re.sub("^(f|d|ll)", "", plain)):
        if stem in _EXACT:
            return _EXACT[stem]
        if stem in _IN_FLOAT64:
            return functools.partial(_in_float64, _IN_FLOAT64[stem])
    if re.fullmatch("(u?int|u?ll|double)2(float|double)", plain):
        return np.asarray
    raise Unrunnable(f"the interpreter has no extern function {name}")


def _in_float64(function: Function, *args: np.ndarray) -> np.ndarray:
    return function(*(arg.astype(np.float64) for arg in args))


def _each(function: Callable[..., float]) -> Function:
    def apply(*args: np.ndarray) -> np.ndarray:
        results = map(function, *(arg.ravel().tolist() for arg in args))
        return np.fromiter(results, np.float64).reshape(args[0].shape)

    return apply


def _on_bits(function: Callable[[str], int]) -> Function:
    def apply(x: np.ndarray) -> np.ndarray:
        unsigned = x.view(f"u{x.itemsize}")
        results = [function(f"{n:0{8 * x.itemsize}b}") for n in unsigned.ravel().tolist()]
        return np.array(results, unsigned.dtype).reshape(x.shape)

    return apply


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _tgamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (ValueError, OverflowError):
        return math.nan if x <= -1 else math.copysign(math.inf, x)


def _remainder(x: float, y: float) -> float:
    return math.nan if y == 0 or math.isinf(x) else math.remainder(x, y)


def _normcdfinv(p: float) -> float:
    if 0 < p < 1:
        return statistics.NormalDist().inv_cdf(p)
    return {0.0: -math.inf, 1.0: math.inf}.get(p, math.nan)


def _erfinv(x: float) -> float:
    if abs(x) < 1e-4:  # Near zero, 1 - x would lose x.
        return math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return math.copysign(_normcdfinv((1 - abs(x)) / 2) / math.sqrt(2), x)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sinpi(x: np.ndarray) -> np.ndarray:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _norm(*args: np.ndarray) -> np.ndarray:
    return functools.reduce(np.hypot, args)


_TO_INTEGER: dict[str, Any] = {"n": np.rint, "z": np.trunc, "d": np.floor, "u": np.ceil}

_EXACT: dict[str, Function] = {
    "abs": np.abs,
    "fabs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "round": _round_half_away,
    "llround": _round_half_away,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fdivide": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "fmod": np.fmod,
    "fdim": lambda a, b: np.where(a <= b, 0, a - b),
    "ldexp": np.ldexp,
    "scalbn": np.ldexp,
    "copysign": np.copysign,
    "nextafter": np.nextafter,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "finite": np.isfinite,
    "isfinite": np.isfinite,
    "signbit": np.signbit,
    "popc": _on_bits(lambda bits: bits.count("1")),
    "clz": _on_bits(lambda bits: len(bits) - len(bits.lstrip("0"))),
    "ffs": _on_bits(lambda bits: bits[::-1].find("1") + 1),
    "brev": _on_bits(lambda bits: int(bits[::-1], 2)),
    **dict.fromkeys(("mulhi", "umulhi", "mul64hi", "umul64hi"), high_product),
}

_IN_FLOAT64: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "cbrt")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **dict.fromkeys(("hypot", "norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *args: 1 / _norm(*args)),
    "sinpi": _sinpi,
    "cospi": lambda x: _sinpi(x % 2 + 0.5),
    "exp10": lambda x: 10.0**x,
    "pow": np.power,
    "powi": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "logb": lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(np.abs(x))),
    "remainder": _each(_remainder),
    "erf": erf,
    "erfc": _each(math.erfc),
    "erfinv": _each(_erfinv),
    "erfcinv": _each(lambda x: -_normcdfinv(x / 2) / math.sqrt(2)),
    "normcdf": _each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _each(_normcdfinv),
    "lgamma": _each(_lgamma),
    "tgamma": _each(_tgamma),
    "cyl_bessel_i0": np.i0,
}
