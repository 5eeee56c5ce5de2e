"""The cosine similarity of matching rows of two matrices, each norm clamped below at eps.

Bug: eps clamps the squared norm instead of the norm.
Trigger: a nonzero row whose norm is below sqrt(eps); its similarity shrinks towards zero.
"""

import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def cosine_kernel(A, B, OUT, D, stride_am, stride_bm, eps, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    ab = tl.zeros((BLOCK,), tl.float32)
    aa = tl.zeros((BLOCK,), tl.float32)
    bb = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, D, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        a = tl.load(A + row * stride_am + cols, mask=cols < D, other=0.0).to(tl.float32)
        b = tl.load(B + row * stride_bm + cols, mask=cols < D, other=0.0).to(tl.float32)
        ab += a * b
        aa += a * a
        bb += b * b
    if BUG:
        norm_a = tl.sqrt(tl.maximum(tl.sum(aa), eps))
        norm_b = tl.sqrt(tl.maximum(tl.sum(bb), eps))
    else:
        norm_a = tl.maximum(tl.sqrt(tl.sum(aa)), eps)
        norm_b = tl.maximum(tl.sqrt(tl.sum(bb)), eps)
    tl.store(OUT + row, tl.sum(ab) / (norm_a * norm_b))


def launch(a, b, eps, bug):
    assert a.ndim == 2 and a.shape == b.shape and a.dtype == b.dtype
    a, b = (x if x.stride(1) == 1 else x.contiguous() for x in (a, b))
    M, D = a.shape
    out = a.new_empty(M)
    cosine_kernel[(M,)](
        a,
        b,
        out,
        D,
        a.stride(0),
        b.stride(0),
        eps,
        BLOCK=min(512, triton.next_power_of_2(D)),
        BUG=bug,
    )
    return out


def reference(a, b, eps):
    return F.cosine_similarity(a.float(), b.float(), dim=-1, eps=eps).to(a.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "a": fk.tensor("M D", range=(-100, 100)),
        "b": fk.tensor("M D", range=(-100, 100)),
        "eps": fk.choice(1e-8, 1e-6),
    },
    "dims": {"M": (1, 32), "D": (1, 2048)},
}


@fk.target(**SPEC)
def cosine_similarity(a, b, eps):
    return launch(a, b, eps, bug=False)


@fk.target(**SPEC)
def cosine_similarity_bug(a, b, eps):
    return launch(a, b, eps, bug=True)
