"""Stores a whole last tile, past the end of the output."""

import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "MEM-01"


def reference(x):
    return x.square()


@triton.jit
def square(x_ptr, out_ptr, n):
    at = positions()
    x = load(x_ptr, at, n)
    tl.store(out_ptr + at, x * x)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_unmasked_store(x):
    out = x.new_empty(x.shape)
    square[grid(x)](x.contiguous(), out, x.numel())
    return out
