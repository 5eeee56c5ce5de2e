"""Causal, dilated depthwise convolution of a (B, C, T) tensor, with an optional bias.

Bug: only the first time tile checks for the left edge, so later tiles can read before the start
of their row. Trigger: T > 64 and a reach, (K - 1) * dilation, longer than the tile of 64.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def kernel(
    X,
    W,
    Bias,
    Y,
    sb,
    sc,
    C,
    T,
    dilation,
    K: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BC: tl.constexpr,
    BT: tl.constexpr,
    BUG: tl.constexpr,
):
    tile, b = tl.program_id(0), tl.program_id(2).to(tl.int64)
    t = tile * BT + tl.arange(0, BT)
    c = (tl.program_id(1) * BC + tl.arange(0, BC)).to(tl.int64)
    mask = (c[:, None] < C) & (t[None, :] < T)
    acc = tl.zeros([BC, BT], tl.float32)
    if HAS_BIAS:
        acc += tl.load(Bias + c, mask=c < C, other=0.0).to(tl.float32)[:, None]
    for k in tl.static_range(K):
        source = t - (K - 1 - k) * dilation
        inside = source >= 0
        if BUG:
            inside = (source >= 0) | (t >= BT)
        x = tl.load(
            X + b * sb + c[:, None] * sc + source[None, :], mask=mask & inside[None, :], other=0.0
        )
        w = tl.load(W + c * K + k, mask=c < C, other=0.0)
        acc += x.to(tl.float32) * w.to(tl.float32)[:, None]
    tl.store(Y + (b * C + c[:, None]) * T + t[None, :], acc.to(Y.dtype.element_ty), mask=mask)


def launch(x, weight, bias, dilation, bug):
    B, C, T = x.shape
    assert weight.shape[0] == C and dilation >= 1
    if x.stride(2) != 1:
        x = x.contiguous()
    weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    y = torch.empty((B, C, T), dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(T, 64), triton.cdiv(C, 16), B)](
        x,
        weight,
        bias,
        y,
        x.stride(0),
        x.stride(1),
        C,
        T,
        dilation,
        K=weight.shape[1],
        HAS_BIAS=bias is not None,
        BC=16,
        BT=64,
        BUG=bug,
    )
    return y


def reference(x, weight, bias, dilation):
    C, K = weight.shape
    padded = F.pad(x, ((K - 1) * dilation, 0))
    return F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=C)


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("B C T", finite=True),
        "weight": fk.tensor("C K", finite=True),
        "bias": fk.tensor("C", finite=True, optional=True),
        "dilation": fk.choice(1, 2, 4, 8, 16, 32),
    },
    "dims": {"B": (1, 3), "C": (1, 48), "T": (1, 300), "K": (2, 7)},
}


@fk.target(**SPEC)
def depthwise_conv1d(x, weight, bias, dilation):
    return launch(x, weight, bias, dilation, bug=False)


@fk.target(**SPEC)
def depthwise_conv1d_bug(x, weight, bias, dilation):
    return launch(x, weight, bias, dilation, bug=True)
