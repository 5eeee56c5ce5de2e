"""The kernel holds a row in one tile, and one autotune config is too short for that."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "CMP-03"


def reference(x):
    return x.sum(-1)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (1024, 2048, 512, 4096)], key=[])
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
def triton_autotune_short_tile(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_sum[(m,)](x.contiguous(), out, n)
    return out
