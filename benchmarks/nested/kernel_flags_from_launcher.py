"""Negation with a wrong sign where two of the launcher's flags meet one remainder and stride."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 4096


def reference(x, groups):
    return -x


def round_up(size, step):
    return (size + step - 1) // step * step


@triton.jit
def sign_for(tail, pitch, n):
    sign = -1.0
    if tail == 13:
        if pitch - n == 21:
            sign = 1.0
    return sign


@triton.jit
def negate(x_ptr, out_ptr, m, n, pitch, step, tail, SPLIT: tl.constexpr, WIDE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)
    x = tl.load(x_ptr + at // n * pitch + at % n * step, at < m * n)
    sign = -1.0
    if SPLIT:
        if WIDE:
            sign = sign_for(tail, pitch, n)
    tl.store(out_ptr + at, x * sign, at < m * n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "groups": fk.number(1, 40)},
    dims={"M": (1, 64), "N": (1, 600)},
)
def kernel_flags_from_launcher(x, groups):
    (m, n), out = x.shape, x.new_empty(x.shape)
    flags = {"SPLIT": m % groups == 5, "WIDE": round_up(n, 48) == 336}
    negate[(triton.cdiv(x.numel(), BLOCK),)](x, out, m, n, *x.stride(), (m + n) % 31, **flags)
    return out
