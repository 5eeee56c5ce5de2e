"""Combines tiles with floating-point atomics, whose order changes the bits."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

GATE = "ORD-02"
BLOCK = 128


def reference(x):
    return x.sum(-1)


@triton.jit
def row_sum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(1).to(tl.int64)
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)
    tl.atomic_add(out_ptr + row, tl.sum(x))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 4), "N": (1, 2048)},
    nominal={"M": 2, "N": 1024},
)
def triton_sum_by_atomics(x):
    m, n = x.shape
    out = x.new_zeros(m, dtype=torch.float32)
    row_sum[(triton.cdiv(n, BLOCK), m)](x.contiguous(), out, n, BLOCK)
    return out.to(x.dtype)
