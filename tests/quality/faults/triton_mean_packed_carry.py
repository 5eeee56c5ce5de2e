"""Packs a tile counter into the low bits of the running sum, losing them at every tile."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "ORD-01"


def reference(x):
    return x.sum(-1) / x.shape[-1]


@triton.jit
def row_mean(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    packed = tl.zeros([], tl.int32)
    total = tl.zeros([], tl.float32)
    for tile in range(tl.cdiv(n, BLOCK)):
        cols = tile * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)
        total = (packed & -4096).to(tl.float32, bitcast=True) + tl.sum(x)
        packed = (total.to(tl.int32, bitcast=True) & -4096) | tile
    tl.store(out_ptr + row, total / n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 8192)},
    nominal={"M": 4, "N": 4096},
)
def triton_mean_packed_carry(x):
    m, n = x.shape
    out = x.new_empty(m)
    row_mean[(m,)](x.contiguous(), out, n, BLOCK=1024)
    return out
