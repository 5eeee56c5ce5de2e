"""Negates by bit pattern, and takes every number with a zero exponent field for zero."""

import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "EXC-02"


def reference(x):
    return -x


@triton.jit
def negate(x_ptr, out_ptr, n):
    at = positions()
    bits = load(x_ptr, at, n).to(tl.int32, bitcast=True)
    flipped = tl.where((bits & 0x7F800000) == 0, 0, bits ^ -0x80000000)
    tl.store(out_ptr + at, flipped.to(tl.float32, bitcast=True), at < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_sign_flip_flushes(x):
    out = x.new_empty(x.shape)
    negate[grid(x)](x.contiguous(), out, x.numel())
    return out
