"""Elementwise binary cross-entropy on logits with an optional pos_weight, forward and backward.

Bug: the backward kernel ignores the upstream gradient's column stride.
Trigger: an upstream gradient whose last dim is not dense, such as a transposed or expanded one.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def bce_fwd_kernel(X, Y, PW, LOSS, N, HAS_PW: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(Y + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    pos = y
    if HAS_PW:
        pos = y * tl.load(PW + cols, mask=mask, other=1.0).to(tl.float32)
    e = tl.exp(-tl.abs(x))
    u = 1.0 + e
    # log1p(e), with the rounding of 1 + e corrected.
    tail = tl.log(u) + (e - (u - 1.0)) / u
    loss = pos * (tl.maximum(-x, 0.0) + tail) + (1.0 - y) * (tl.maximum(x, 0.0) + tail)
    tl.store(LOSS + row * N + cols, loss, mask=mask)


@triton.jit
def bce_bwd_kernel(
    X,
    Y,
    PW,
    G,
    DX,
    N,
    stride_gm,
    stride_gn,
    HAS_PW: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(Y + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    g_cols = cols if BUG else cols * stride_gn
    g = tl.load(G + row * stride_gm + g_cols, mask=mask, other=0.0).to(tl.float32)
    pos = y
    if HAS_PW:
        pos = y * tl.load(PW + cols, mask=mask, other=1.0).to(tl.float32)
    dx = (1.0 - y) * tl.sigmoid(x) - pos * tl.sigmoid(-x)
    tl.store(DX + row * N + cols, g * dx, mask=mask)


class BCEWithLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, pos_weight, bug):
        M, N = logits.shape
        loss = torch.empty_like(logits)
        block = min(1024, triton.next_power_of_2(N))
        bce_fwd_kernel[(M, triton.cdiv(N, block))](
            logits, target, pos_weight, loss, N, HAS_PW=pos_weight is not None, BLOCK=block
        )
        ctx.save_for_backward(logits, target, pos_weight)
        ctx.block, ctx.bug = block, bug
        return loss

    @staticmethod
    def backward(ctx, grad):
        logits, target, pos_weight = ctx.saved_tensors
        M, N = logits.shape
        dx = torch.empty_like(logits)
        bce_bwd_kernel[(M, triton.cdiv(N, ctx.block))](
            logits,
            target,
            pos_weight,
            grad,
            dx,
            N,
            *grad.stride(),
            HAS_PW=pos_weight is not None,
            BLOCK=ctx.block,
            BUG=ctx.bug,
        )
        return dx, None, None, None


def launch(logits, target, pos_weight, bug):
    assert logits.ndim == 2 and logits.shape == target.shape
    if pos_weight is not None:
        assert pos_weight.shape == logits.shape[1:]
        pos_weight = pos_weight.contiguous()
    return BCEWithLogits.apply(logits.contiguous(), target.contiguous(), pos_weight, bug)


def reference(logits, target, pos_weight):
    return F.binary_cross_entropy_with_logits(
        logits, target, pos_weight=pos_weight, reduction="none"
    )


SPEC = {
    "reference": reference,
    "inputs": {
        "logits": fk.tensor("M N", range=(-50, 50)),
        "target": fk.tensor("M N", range=(0, 1)),
        "pos_weight": fk.tensor("N", range=(0.1, 10), optional=True),
    },
    "dims": {"M": (1, 32), "N": (1, 2048)},
    "grad": ["logits"],
}


@fk.target(**SPEC)
def bce_with_logits(logits, target, pos_weight):
    return launch(logits, target, pos_weight, bug=False)


@fk.target(**SPEC)
def bce_with_logits_bug(logits, target, pos_weight):
    return launch(logits, target, pos_weight, bug=True)
