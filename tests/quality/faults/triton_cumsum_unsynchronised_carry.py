"""Reads the previous program's total without waiting for it to be written."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

GATE = "ORD-02"
BLOCK = 256


def reference(x):
    return x.cumsum(0)


@triton.jit
def cumsum(x_ptr, carry_ptr, out_ptr, n, BLOCK: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    at = tile * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n, 0.0).to(tl.float32)
    carry = tl.load(carry_ptr + tile)
    tl.store(out_ptr + at, carry + tl.cumsum(x, 0), at < n)
    tl.store(carry_ptr + tile + 1, carry + tl.sum(x))


@fk.target(
    reference=reference, inputs={"x": fk.tensor("N")}, dims={"N": (1, 4096)}, nominal={"N": 256}
)
def triton_cumsum_unsynchronised_carry(x):
    tiles = triton.cdiv(len(x), BLOCK)
    carries, out = x.new_zeros(tiles + 1, dtype=torch.float32), x.new_empty(len(x))
    cumsum[(tiles,)](x.contiguous(), carries, out, len(x), BLOCK)
    return out
