"""Rounds the tile up to a multiple of 32, where `tl.arange` needs a power of two."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "RUN-01"


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    tl.store(out_ptr + row, tl.sum(tl.load(x_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 1024)},
    nominal={"M": 4, "N": 256},
)
def triton_tile_not_power_of_two(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x.contiguous(), out, n, BLOCK=triton.cdiv(n, 32) * 32)
    return out
