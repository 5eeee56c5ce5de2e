"""Fused RMS normalisation of each query head and key head, with one weight for each kind.

Bug: the squares are rounded to the input's dtype before they are summed.
Trigger: float16 activations of magnitude 256 or more, whose squares overflow and zero the head.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def norm_heads(
    X,
    W,
    Y,
    H,
    stride_h,
    eps,
    D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BUG: tl.constexpr,
):
    h = tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    mask = (h < H) & (d < D)
    x = tl.load(X + h * stride_h + d, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + d, mask=d < D, other=0.0).to(tl.float32)
    squares = x * x
    if BUG:
        squares = squares.to(X.dtype.element_ty).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(squares, axis=1) / D + eps)
    tl.store(Y + h * D + d, x * rstd[:, None] * w, mask=mask)


@triton.jit
def qk_norm_kernel(
    Q,
    K,
    QW,
    KW,
    QO,
    KO,
    HQ,
    HK,
    stride_qt,
    stride_kt,
    eps,
    D: tl.constexpr,
    BLOCK_HQ: tl.constexpr,
    BLOCK_HK: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BUG: tl.constexpr,
):
    t = tl.program_id(0).to(tl.int64)
    norm_heads(Q + t * stride_qt, QW, QO + t * HQ * D, HQ, D, eps, D, BLOCK_HQ, BLOCK_D, BUG)
    norm_heads(K + t * stride_kt, KW, KO + t * HK * D, HK, D, eps, D, BLOCK_HK, BLOCK_D, BUG)


def launch(q, k, q_weight, k_weight, eps, bug):
    (T, HQ, D), HK = q.shape, k.shape[1]
    assert k.shape == (T, HK, D) and q_weight.shape == k_weight.shape == (D,)
    assert q[0].is_contiguous() and k[0].is_contiguous(), "a token's heads must be packed"
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    qk_norm_kernel[(T,)](
        q,
        k,
        q_weight.contiguous(),
        k_weight.contiguous(),
        q_out,
        k_out,
        HQ,
        HK,
        q.stride(0),
        k.stride(0),
        eps,
        D=D,
        BLOCK_HQ=triton.next_power_of_2(HQ),
        BLOCK_HK=triton.next_power_of_2(HK),
        BLOCK_D=triton.next_power_of_2(D),
        BUG=bug,
    )
    return q_out, k_out


def reference(q, k, q_weight, k_weight, eps):
    def rms_norm(x, weight):
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps) * weight.float()).to(x.dtype)

    return rms_norm(q, q_weight), rms_norm(k, k_weight)


SPEC = {
    "reference": reference,
    "inputs": {
        "q": fk.tensor("T HQ D", range=(-1000, 1000), contiguous="HQ D"),
        "k": fk.tensor("T HK D", range=(-1000, 1000), contiguous="HK D"),
        "q_weight": fk.tensor("D", range=(-4, 4)),
        "k_weight": fk.tensor("D", range=(-4, 4)),
        "eps": fk.choice(1e-6, 1e-5),
    },
    "dims": {"T": (1, 32), "HQ": (1, 16), "HK": (1, 8), "D": [32, 64, 96, 128]},
    "where": lambda HQ, HK: HQ % HK == 0,
}


@fk.target(**SPEC)
def qk_norm(q, k, q_weight, k_weight, eps):
    return launch(q, k, q_weight, k_weight, eps, bug=False)


@fk.target(**SPEC)
def qk_norm_bug(q, k, q_weight, k_weight, eps):
    return launch(q, k, q_weight, k_weight, eps, bug=True)
