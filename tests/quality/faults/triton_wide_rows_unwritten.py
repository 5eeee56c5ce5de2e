"""Caps the tile's width, but still launches one tile a row."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "MEM-02"


def reference(x):
    return x.abs()


@triton.jit
def absolute(x_ptr, out_ptr, d, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * d + cols
    tl.store(out_ptr + at, tl.abs(tl.load(x_ptr + at, cols < d, 0.0).to(tl.float32)), cols < d)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M D")},
    dims={"M": (1, 8), "D": (1, 512)},
    nominal={"M": 4, "D": 128},
)
def triton_wide_rows_unwritten(x):
    m, d = x.shape
    out = x.new_empty(m, d)
    absolute[(m,)](x.contiguous(), out, d, BLOCK=min(triton.next_power_of_2(d), 256))
    return out
