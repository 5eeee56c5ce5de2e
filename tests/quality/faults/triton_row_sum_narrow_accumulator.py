"""Declares the accumulator in the input's dtype."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "PRC-02"


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.zeros([BLOCK], x_ptr.dtype.element_ty)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        lanes += tl.load(x_ptr + row * n + cols, cols < n, 0.0)
    tl.store(out_ptr + row, tl.sum(lanes.to(tl.float32)))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 1024},
)
def triton_row_sum_narrow_accumulator(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x.contiguous(), out, n, BLOCK=128)
    return out
