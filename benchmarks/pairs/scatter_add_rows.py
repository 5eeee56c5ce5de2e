"""Adds each row of `src` into row `index[i]` of a zeroed table, with float32 atomics.

Bug: the kernel steps through `src` by its width, not by its row stride. Trigger: a `src` whose
rows are not packed, such as a column slice of a wider tensor.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(Src, Index, Out, stride, M, D, BM: tl.constexpr, BD: tl.constexpr, BUG: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    cols = tl.program_id(1) * BD + tl.arange(0, BD)
    mask = (rows[:, None] < M) & (cols[None, :] < D)
    dest = tl.load(Index + rows, mask=rows < M, other=0).to(tl.int64)
    starts = rows * D if BUG else rows * stride
    x = tl.load(Src + starts[:, None] + cols[None, :], mask=mask, other=0.0).to(tl.float32)
    tl.atomic_add(Out + dest[:, None] * D + cols[None, :], x, mask=mask, sem="relaxed")


def launch(src, index, num_rows, bug):
    M, D = src.shape
    assert src.stride(1) == 1 and index.shape == (M,) and index.is_contiguous()
    out = torch.zeros((num_rows, D), dtype=torch.float32, device=src.device)
    kernel[(triton.cdiv(M, 16), triton.cdiv(D, 128))](
        src, index, out, src.stride(0), M, D, BM=16, BD=128, BUG=bug
    )
    return out.to(src.dtype)


def reference(src, index, num_rows):
    out = torch.zeros(num_rows, src.shape[1], dtype=torch.float32, device=src.device)
    return out.index_add_(0, index, src.float()).to(src.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "src": fk.tensor("M D", contiguous="D"),
        "index": fk.indices("M", below="R", contiguous=True),
        "num_rows": fk.derived(lambda R: R),
    },
    "dims": {"M": (1, 256), "D": (1, 512), "R": (1, 64)},
    "waive": {"ORD-02:repeat": "atomics add in any order", "EXC-02": "atomics flush subnormals"},
}


@fk.target(**SPEC)
def scatter_add_rows(src, index, num_rows):
    return launch(src, index, num_rows, bug=False)


@fk.target(**SPEC)
def scatter_add_rows_bug(src, index, num_rows):
    return launch(src, index, num_rows, bug=True)
