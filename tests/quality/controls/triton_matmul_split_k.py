"""An autotuned matrix product whose two halves of K meet in a float32 buffer."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

SPLITS = 2


def reference(a, b):
    return a @ b


@triton.autotune([triton.Config({"DEPTH": depth}) for depth in (32, 64)], key=[])
@triton.jit
def matmul(a_ptr, b_ptr, parts_ptr, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    split = tl.program_id(2)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(split * DEPTH, k, tl.num_programs(2) * DEPTH):
        inner = start + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        b = tl.load(b_ptr + inner[:, None] * n + cols, (inner[:, None] < k) & (cols < n), 0.0)
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    tl.store(parts_ptr + (split * m + rows) * n + cols, total, (rows < m) & (cols < n))


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M K"), "b": fk.tensor("K N")},
    dims={"M": (1, 48), "K": (1, 256), "N": (1, 48)},
    nominal={"M": 32, "K": 128, "N": 32},
)
def triton_matmul_split_k(a, b):
    (m, k), n = a.shape, b.shape[1]
    parts = a.new_empty(SPLITS, m, n, dtype=torch.float32)
    grid = (triton.cdiv(m, 32), triton.cdiv(n, 32), SPLITS)
    matmul[grid](a.contiguous(), b.contiguous(), parts, m, n, k, TILE=32)
    return parts.sum(0).to(a.dtype)
