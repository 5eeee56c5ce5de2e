"""Inclusive cumulative sum over packed sequences, restarting at each boundary of cu_seqlens.

Bug: the carry is set to the last chunk's total instead of being increased by it.
Trigger: a sequence of more than two chunks, which is more than 128 tokens.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def cumsum_kernel(
    X, Y, CuSeqlens, D, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr, BUG: tl.constexpr
):
    segment = tl.program_id(0)
    cols = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tl.load(CuSeqlens + segment)
    end = tl.load(CuSeqlens + segment + 1)
    carry = tl.zeros([BLOCK_D], dtype=tl.float32)
    for base in range(start, end, BLOCK_T):
        rows = (base + tl.arange(0, BLOCK_T)).to(tl.int64)
        at = rows[:, None] * D + cols[None, :]
        mask = (rows < end)[:, None] & (cols < D)[None, :]
        x = tl.load(X + at, mask=mask, other=0.0).to(tl.float32)
        tl.store(Y + at, tl.cumsum(x, axis=0) + carry[None, :], mask=mask)
        if BUG:
            carry = tl.sum(x, axis=0)
        else:
            carry += tl.sum(x, axis=0)


def launch(x, cu_seqlens, bug):
    assert x.ndim == 2 and cu_seqlens.dtype == torch.int32
    x = x.contiguous()
    y = torch.empty_like(x)
    D = x.shape[1]
    grid = (cu_seqlens.numel() - 1, triton.cdiv(D, 32))
    cumsum_kernel[grid](x, y, cu_seqlens, D, BLOCK_T=64, BLOCK_D=32, BUG=bug)
    return y


def reference(x, cu_seqlens):
    parts = x.float().split(cu_seqlens.diff().tolist())
    return torch.cat([part.cumsum(0) for part in parts]).to(x.dtype)


CONTRACT = {
    "reference": reference,
    "inputs": {"x": fk.tensor("T D"), "cu_seqlens": fk.offsets("T", segments="B")},
    "dims": {"T": (1, 512), "D": (1, 64), "B": (1, 8)},
}


@fk.target(**CONTRACT)
def segmented_cumsum(x, cu_seqlens):
    return launch(x, cu_seqlens, bug=False)


@fk.target(**CONTRACT)
def segmented_cumsum_bug(x, cu_seqlens):
    return launch(x, cu_seqlens, bug=True)
