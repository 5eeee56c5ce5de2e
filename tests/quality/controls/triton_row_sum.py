"""A row sum in 256 lanes over a strided input."""

import triton
import triton.language as tl

import fuzzkern as fk


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK).to(tl.int64)
        lanes += tl.load(x_ptr + row * row_stride + cols * col_stride, cols < n, 0.0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(lanes))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 512},
)
def triton_row_sum(x):
    out = x.new_empty(len(x))
    row_sum[(len(x),)](x, out, x.shape[1], *x.stride(), BLOCK=256)
    return out
