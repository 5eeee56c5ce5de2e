"""Puts the batch on the grid's y axis, which ends at 65,535."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "RES-02"
BLOCK = 32


def reference(x):
    return x.abs()


@triton.jit
def absolute(x_ptr, out_ptr, d, BLOCK: tl.constexpr):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(1).to(tl.int64) * d + cols
    tl.store(out_ptr + at, tl.abs(tl.load(x_ptr + at, cols < d, 0.0).to(tl.float32)), cols < d)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B D")},
    dims={"B": (1, 131072), "D": (1, 32)},
    nominal={"B": 8, "D": 32},
)
def triton_batch_on_grid_y(x):
    batch, d = x.shape
    out = x.new_empty(batch, d)
    absolute[(triton.cdiv(d, BLOCK), batch)](x.contiguous(), out, d, BLOCK)
    return out
