"""Doubling that forgets a row whose greatest and least values lie in two narrow windows."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 256


def reference(x):
    return x * 2


@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < n
    x = tl.load(x_ptr + at, mask, 0.0).to(tl.float32)
    top, bottom, factor = tl.max(x, 0), tl.min(x, 0), 2.0
    if top > 310.0 and top < 330.0:
        if top + bottom > 200.0 and top + bottom < 210.0:
            if n % 11 == 7:
                factor = 1.0
    tl.store(out_ptr + at, x * factor, mask)


@fk.target(reference=reference, inputs={"x": fk.tensor("M N")}, dims={"M": (1, 8), "N": (1, 256)})
def kernel_scale_by_range(x):
    out = x.new_empty(x.shape)
    double[(len(x),)](x.contiguous(), out, x.shape[1], BLOCK)
    return out
