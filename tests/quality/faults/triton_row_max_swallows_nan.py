"""Relies on `tl.max`, which drops NaN."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "EXC-01"


def reference(x):
    return x.amax(-1)


@triton.jit
def row_max(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, float("-inf")).to(tl.float32)
    tl.store(out_ptr + row, tl.max(x))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 256},
)
def triton_row_max_swallows_nan(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_max[(m,)](x.contiguous(), out, n, BLOCK=triton.next_power_of_2(n))
    return out
