"""A prefix sum that carries a total from tile to tile."""

import triton
import triton.language as tl

import fuzzkern as fk


def reference(x):
    return x.cumsum(-1)


@triton.jit
def cumsum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * n
    carry = tl.full([], 0.0, tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + base + cols, cols < n, 0.0).to(tl.float32)
        tl.store(out_ptr + base + cols, carry + tl.cumsum(x, 0), cols < n)
        carry += tl.sum(x)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 2048)},
    nominal={"M": 4, "N": 512},
)
def triton_cumsum(x):
    out = x.new_empty(x.shape)
    cumsum[(len(x),)](x.contiguous(), out, x.shape[1], BLOCK=256)
    return out
