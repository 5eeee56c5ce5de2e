"""Sentence embeddings: the mean of the hidden states over the tokens that an attention mask keeps.

Bug: the kernel stops at the number of kept tokens, as if padding were always on the right.
Trigger: a mask with left padding or holes.
"""

import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def pool_kernel(
    H,
    MASK,
    OUT,
    T,
    D,
    stride_hb,
    stride_ht,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BUG: tl.constexpr,
):
    b = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    count = tl.zeros((), tl.int32)
    last = tl.zeros((), tl.int32)
    for start in range(0, T, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        keep = tl.load(MASK + b * T + t, mask=t < T, other=0) != 0
        count += tl.sum(keep.to(tl.int32), axis=0)
        last = tl.maximum(last, tl.max(tl.where(keep, t + 1, 0), axis=0))
    end = count if BUG else last
    acc = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, end, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        keep = tl.load(MASK + b * T + t, mask=t < end, other=0) != 0
        ptrs = H + b * stride_hb + t[:, None].to(tl.int64) * stride_ht + d[None, :]
        h = tl.load(ptrs, mask=keep[:, None] & (d[None, :] < D), other=0.0)
        acc += tl.sum(h.to(tl.float32), axis=0)
    tl.store(OUT + b * D + d, acc / tl.maximum(count, 1).to(tl.float32), mask=d < D)


def launch(hidden, mask, bug):
    B, T, D = hidden.shape
    assert mask.shape == (B, T)
    assert D == 1 or hidden.stride(2) == 1
    out = hidden.new_empty(B, D)
    pool_kernel[(B, triton.cdiv(D, 128))](
        hidden,
        mask.contiguous(),
        out,
        T,
        D,
        hidden.stride(0),
        hidden.stride(1),
        BLOCK_T=32,
        BLOCK_D=128,
        BUG=bug,
    )
    return out


def reference(hidden, mask):
    weights = mask[..., None].float()
    return ((hidden.float() * weights).sum(1) / weights.sum(1).clamp(min=1e-9)).to(hidden.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "hidden": fk.tensor("B T D", range=(-100, 100), contiguous="D"),
        "mask": fk.tensor("B T", dtype="int64", range=(0, 1)),
    },
    "dims": {"B": (1, 4), "T": (1, 200), "D": (1, 384)},
}


@fk.target(**SPEC)
def masked_mean_pool(hidden, mask):
    return launch(hidden, mask, bug=False)


@fk.target(**SPEC)
def masked_mean_pool_bug(hidden, mask):
    return launch(hidden, mask, bug=True)
