"""The builder's operations on numbers: constants, casts, elementwise maths and `dot`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir

from fuzzkern.backends.triton.interpreter import libdevice, wgmma
from fuzzkern.backends.triton.interpreter.formats import (
    Handle,
    convert,
    decode,
    encode,
    held_as,
    rounded,
    rounded_toward_zero,
    stored_as,
)
from fuzzkern.runtime.backend import current_trace

Method = Callable[..., Handle]


def constant(value: Any, dtype: Any) -> Handle:
    if dtype.is_floating():
        # The compiler's narrow constants pass through a C float.
        wide = np.float64 if dtype.is_fp64() else np.float32
        return Handle(rounded(np.array([value], wide), dtype), dtype)
    return Handle(np.array([value]).astype(held_as(dtype)), dtype)


def _constant(dtype: Any) -> Method:
    return lambda self, value: constant(value, dtype)


def _unary(function: Callable[..., np.ndarray]) -> Method:
    return lambda self, x: Handle(rounded(function(x.data), x.dtype), x.dtype)


def _floats(function: Callable[..., np.ndarray]) -> Method:
    def method(self: object, a: Handle, b: Handle) -> Handle:
        data = function(a.data, b.data)
        return Handle(data if a.dtype.name == "fp32" else rounded(data, a.dtype), a.dtype)

    return method


def _integers(function: Callable[..., np.ndarray]) -> Method:
    def method(self: object, a: Handle, b: Handle) -> Handle:
        if a.dtype.name == "int1":  # One bit wraps round, where numpy's booleans saturate.
            bits = function(a.data.astype(np.int8), b.data.astype(np.int8))
            return Handle((bits & 1).astype(bool), a.dtype)
        return Handle(function(a.data, b.data), a.dtype)

    return method


def _exact(function: Callable[..., np.ndarray]) -> Method:
    return lambda self, a, b: Handle(function(a.data, b.data), a.dtype)


def _compare(function: Callable[..., np.ndarray]) -> Method:
    return lambda self, a, b: Handle(function(a.data, b.data), tl.int1)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Toward zero, as in C. Dividing by zero does not trap on a GPU: it sets every bit."""
    quotient = (a - np.fmod(a, b)) // b
    return quotient if b.all() else np.where(b == 0, ~np.zeros_like(quotient), quotient)


def _shift_right(kind: str) -> Callable[..., np.ndarray]:
    """The instruction, not the dtype, says whether the sign bit spreads."""

    def shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        view = f"{kind}{a.itemsize}"
        return (a.view(view) >> b.view(view)).view(a.dtype)

    return shift


def _unsigned_high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    view = f"u{a.itemsize}"
    return libdevice.high_product(a.view(view), b.view(view)).view(a.dtype)


def _dot_operand(operand: Handle, precision: Any) -> np.ndarray:
    data = operand.data
    if operand.dtype.name == "fp32" and precision.name == "TF32":
        current_trace().used_tf32 = True
        # Tensor cores ignore the last 13 bits; nothing rounds them first.
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    if operand.dtype.name == "fp32" and precision.name == "BF16x3":
        high = rounded(data, tl.bfloat16)
        return np.where(np.isfinite(high), high + rounded(data - high, tl.bfloat16), high)
    if operand.dtype.name == "fp64":
        return data
    return data.astype(np.float32 if data.dtype.kind == "f" else np.int32, copy=False)


class Arithmetic:
    options: Any

    get_int1 = _constant(tl.int1)
    get_int8, get_uint8 = _constant(tl.int8), _constant(tl.uint8)
    get_int16, get_uint16 = _constant(tl.int16), _constant(tl.uint16)
    get_int32, get_uint32 = _constant(tl.int32), _constant(tl.uint32)
    get_int64, get_uint64 = _constant(tl.int64), _constant(tl.uint64)
    get_fp16, get_bf16 = _constant(tl.float16), _constant(tl.bfloat16)
    get_fp32, get_fp64 = _constant(tl.float32), _constant(tl.float64)

    def get_null_value(self, dtype: Any) -> Handle:
        return Handle(np.zeros(1, held_as(dtype)), dtype)

    def get_all_ones_value(self, dtype: Any) -> Handle:
        return Handle(~np.zeros(1, held_as(dtype)), dtype)

    def create_int_cast(self, value: Handle, target: Any, signed: bool = False) -> Handle:
        return convert(value, target.scalar)

    create_si_to_fp = create_ui_to_fp = create_fp_to_si = create_fp_to_ui = create_int_cast
    create_fp_ext = create_fp_trunc = create_int_cast

    def create_fp_to_fp(self, value: Handle, target: Any, rounding: Any) -> Handle:
        if rounding is not None and rounding == ir.ROUNDING_MODE.RTZ:
            return Handle(rounded_toward_zero(value.data, target.scalar), target.scalar)
        return convert(value, target.scalar)

    def create_bitcast(self, value: Handle, target: Any) -> Handle:
        dtype = target.scalar
        bits = encode(value.data, value.dtype).view(stored_as(dtype))
        return Handle(decode(bits, dtype), dtype, value.origin)

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    create_fadd = _floats(np.add)
    create_fsub = _floats(np.subtract)
    create_fmul = _floats(np.multiply)
    create_fdiv = create_precise_divf = create_approx_divf = _floats(np.divide)
    create_frem = _floats(np.fmod)

    create_add = _integers(np.add)
    create_sub = _integers(np.subtract)
    create_mul = _integers(np.multiply)
    create_sdiv = create_udiv = _integers(_divide)
    create_srem = create_urem = _integers(np.fmod)
    create_shl = _integers(np.left_shift)
    create_ashr = _integers(_shift_right("i"))
    create_lshr = _integers(_shift_right("u"))
    create_umulhi = _exact(_unsigned_high_product)
    create_and = _exact(np.bitwise_and)
    create_or = _exact(np.bitwise_or)
    create_xor = _exact(np.bitwise_xor)

    create_minsi = create_minui = create_minimumf = _exact(np.minimum)
    create_maxsi = create_maxui = create_maximumf = _exact(np.maximum)
    create_minnumf = _exact(np.fmin)
    create_maxnumf = _exact(np.fmax)

    create_icmpSLT = create_icmpULT = create_fcmpOLT = _compare(np.less)
    create_icmpSLE = create_icmpULE = create_fcmpOLE = _compare(np.less_equal)
    create_icmpSGT = create_icmpUGT = create_fcmpOGT = _compare(np.greater)
    create_icmpSGE = create_icmpUGE = create_fcmpOGE = _compare(np.greater_equal)
    create_icmpEQ = create_fcmpOEQ = _compare(np.equal)
    create_icmpNE = create_fcmpUNE = _compare(np.not_equal)

    create_fneg = _unary(np.negative)
    create_fabs = create_iabs = _unary(np.abs)
    create_floor = _unary(np.floor)
    create_ceil = _unary(np.ceil)
    create_exp = _unary(np.exp)
    create_exp2 = _unary(np.exp2)
    create_log = _unary(np.log)
    create_log2 = _unary(np.log2)
    create_sin = _unary(np.sin)
    create_cos = _unary(np.cos)
    create_erf = _unary(libdevice.erf)
    create_sqrt = create_precise_sqrt = _unary(np.sqrt)
    create_rsqrt = _unary(lambda x: 1 / np.sqrt(x))

    def create_fma(self, a: Handle, b: Handle, c: Handle) -> Handle:
        wide = np.longdouble if c.dtype.is_fp64() else np.float64
        return Handle(rounded(a.data.astype(wide) * b.data + c.data, c.dtype), c.dtype)

    def create_clampf(self, x: Handle, low: Handle, high: Handle, nan: Any) -> Handle:
        if nan == tl.PropagateNan.ALL:
            return Handle(np.minimum(np.maximum(x.data, low.data), high.data), x.dtype)
        return Handle(np.fmin(np.fmax(x.data, low.data), high.data), x.dtype)

    def create_select(self, condition: Handle, a: Handle, b: Handle) -> Handle:
        origin = a.origin if a.origin is b.origin else None
        return Handle(np.where(condition.data, a.data, b.data), a.dtype, origin)

    def create_dot(
        self, a: Handle, b: Handle, acc: Handle, precision: Any, imprecise: int
    ) -> Handle:
        if wgmma.applies(a, b, acc, imprecise, self.options.num_warps):
            return Handle(wgmma.dot(a, b, acc.data, imprecise), acc.dtype)
        product = _dot_operand(a, precision) @ _dot_operand(b, precision)
        return Handle(rounded(product + acc.data, acc.dtype), acc.dtype)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Handle], result: Any, pure: bool
    ) -> Handle:
        data = libdevice.call(symbol, [arg.data for arg in args], held_as(result.scalar))
        return Handle(data, result.scalar)
