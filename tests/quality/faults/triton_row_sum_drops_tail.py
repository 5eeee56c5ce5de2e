"""Rounds the number of tiles down, and so drops a partial last tile."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "CMP-03"


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.zeros([BLOCK], tl.float32)
    for tile in range(n // BLOCK):
        cols = tile * BLOCK + tl.arange(0, BLOCK)
        lanes += tl.load(x_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(lanes))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 512},
)
def triton_row_sum_drops_tail(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x.contiguous(), out, n, BLOCK=min(triton.next_power_of_2(n), 256))
    return out
