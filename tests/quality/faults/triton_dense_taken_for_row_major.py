"""Skips the copy for any dense input, but writes a row-major output."""

import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "LAY-01"


def reference(x):
    return x * 0.5


@triton.jit
def halve(x_ptr, out_ptr, n):
    at = positions()
    tl.store(out_ptr + at, load(x_ptr, at, n) * 0.5, at < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 32), "N": (1, 512)},
    nominal={"M": 8, "N": 256},
)
def triton_dense_taken_for_row_major(x):
    if not x.T.is_contiguous():
        x = x.contiguous()
    out = x.new_empty(x.shape)
    halve[grid(x)](x, out, x.numel())
    return out
