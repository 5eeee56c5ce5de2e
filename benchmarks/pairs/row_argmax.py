"""Greedy sampling: the index of each row's largest logit, the first one if several are equal.

Bug: a later block replaces the running best when it is equal as well as when it is greater.
Trigger: a row longer than one block of 512 whose maximum occurs in two different blocks.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def argmax_kernel(X, OUT, V, stride_xm, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best = tl.full((), float("-inf"), tl.float32)
    best_index = tl.zeros((), tl.int32)
    for start in range(0, V, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * stride_xm + cols, mask=cols < V, other=float("-inf")).to(tl.float32)
        top, index = tl.max(x, axis=0, return_indices=True, return_indices_tie_break_left=True)
        better = top >= best if BUG else top > best
        best_index = tl.where(better, start + index, best_index)
        best = tl.where(better, top, best)
    tl.store(OUT + row, best_index.to(tl.int64))


def launch(logits, bug):
    assert logits.ndim == 2
    M, V = logits.shape
    assert V == 1 or logits.stride(1) == 1, "the vocabulary dim must be contiguous"
    out = torch.empty(M, dtype=torch.int64, device=logits.device)
    argmax_kernel[(M,)](logits, out, V, logits.stride(0), BLOCK=512, BUG=bug)
    return out


def reference(logits):
    return logits.argmax(-1)


SPEC = {
    "reference": reference,
    "inputs": {"logits": fk.tensor("M V", range=(-100, 100), special=["-inf"], contiguous="V")},
    "dims": {"M": (1, 16), "V": (1, 4096)},
}


@fk.target(**SPEC)
def row_argmax(logits):
    return launch(logits, bug=False)


@fk.target(**SPEC)
def row_argmax_bug(logits):
    return launch(logits, bug=True)
