"""Multiplies the row by its stride in int32, which wraps past 2^31 elements."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "MEM-01"


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK).to(tl.int64)
    x = tl.load(x_ptr + row * row_stride + cols * col_stride, cols < n, 0.0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(x))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 4096)},
    nominal={"M": 8, "N": 256},
)
def triton_int32_row_offset(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x, out, n, *x.stride(), BLOCK=triton.next_power_of_2(n))
    return out
