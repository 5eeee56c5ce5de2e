"""Writes the sum back into the residual, which the harness does not allow."""

import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "MEM-03"


def reference(x, residual):
    return (x + residual).abs()


@triton.jit
def add_abs(x_ptr, residual_ptr, out_ptr, n):
    at = positions()
    total = load(x_ptr, at, n) + load(residual_ptr, at, n)
    tl.store(residual_ptr + at, total, at < n)
    tl.store(out_ptr + at, tl.abs(total), at < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "residual": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_add_updates_residual(x, residual):
    out = x.new_empty(x.shape)
    add_abs[grid(x)](x.contiguous(), residual.contiguous(), out, x.numel())
    return out
