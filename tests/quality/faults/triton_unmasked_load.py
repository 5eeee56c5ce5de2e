"""Masks the values after loading them, so that the load runs past the last row."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "MEM-01"


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(tl.where(cols < n, x, 0.0)))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 1024)},
    nominal={"M": 4, "N": 256},
)
def triton_unmasked_load(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x.contiguous(), out, n, BLOCK=triton.next_power_of_2(n))
    return out
