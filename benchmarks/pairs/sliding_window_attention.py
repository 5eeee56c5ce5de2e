"""Causal sliding-window attention: each query sees itself and the `window - 1` keys before it.

Bug: the number of key blocks to look back over is rounded down, so the first queries of a block
lose their oldest keys. Trigger: a sequence longer than one block of 32, and a window that is 2 to
31 past a multiple of 32 and does not reach back to the first key.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(
    Q,
    K,
    V,
    Out,
    sqb,
    sqh,
    sqt,
    skb,
    skh,
    skt,
    svb,
    svh,
    svt,
    H,
    T,
    window,
    scale,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    block, bh = tl.program_id(0), tl.program_id(1).to(tl.int64)
    b, h = bh // H, bh % H
    rows = (block * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    d = tl.arange(0, D)
    q = tl.load(
        Q + b * sqb + h * sqh + rows[:, None] * sqt + d[None, :], mask=rows[:, None] < T, other=0.0
    )
    K += b * skb + h * skh
    V += b * svb + h * svh
    back = window // BLOCK if BUG else tl.cdiv(window - 1, BLOCK)
    m = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, D], tl.float32)
    for j in range(tl.maximum(block - back, 0), block + 1):
        cols = (j * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
        k = tl.load(K + cols[None, :] * skt + d[:, None], mask=cols[None, :] < T, other=0.0)
        v = tl.load(V + cols[:, None] * svt + d[None, :], mask=cols[:, None] < T, other=0.0)
        gap = rows[:, None] - cols[None, :]
        s = tl.where((gap >= 0) & (gap < window), tl.dot(q, k) * scale, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        shift = tl.where(m_new == float("-inf"), 0.0, m_new)
        p = tl.exp(s - shift[:, None])
        alpha = tl.exp(m - shift)
        total = total * alpha + tl.sum(p, 1)
        acc = acc * alpha[:, None] + tl.dot(p.to(v.dtype), v)
        m = m_new
    out = (acc / total[:, None]).to(Out.dtype.element_ty)
    tl.store(Out + (bh * T + rows[:, None]) * D + d[None, :], out, mask=rows[:, None] < T)


def launch(q, k, v, window, bug):
    B, H, T, D = q.shape
    assert q.shape == k.shape == v.shape and D in (16, 32, 64, 128) and window >= 1
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    kernel[(triton.cdiv(T, 32), B * H)](
        q,
        k,
        v,
        out,
        *q.stride()[:3],
        *k.stride()[:3],
        *v.stride()[:3],
        H,
        T,
        window,
        D**-0.5,
        D=D,
        BLOCK=32,
        BUG=bug,
    )
    return out


def reference(q, k, v, window):
    pos = torch.arange(q.shape[2], device=q.device)
    gap = pos[:, None] - pos
    scores = q.float() @ k.float().transpose(-1, -2) * q.shape[-1] ** -0.5
    scores = scores.masked_fill((gap < 0) | (gap >= window), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        **dict.fromkeys("qkv", fk.tensor("B H T D", range=(-10, 10), contiguous="D")),
        "window": fk.number(1, 128),
    },
    "dims": {"B": (1, 2), "H": (1, 4), "T": (1, 192), "D": [16, 32, 64]},
    "dtypes": ["float16", "bfloat16"],
    "precision": "dtype",
}


@fk.target(**SPEC)
def sliding_window_attention(q, k, v, window):
    return launch(q, k, v, window, bug=False)


@fk.target(**SPEC)
def sliding_window_attention_bug(q, k, v, window):
    return launch(q, k, v, window, bug=True)
