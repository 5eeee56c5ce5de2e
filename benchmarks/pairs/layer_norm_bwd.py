"""Layer norm, forward and backward, as an autograd function.

Bug: the backward pass clamps rows past the end to the last row and does not mask them, so that
row is counted several times in the weight and bias gradients.
Trigger: a number of rows that is not a multiple of 4.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk

ROWS = 4


@triton.jit
def forward_kernel(X, W, B, Y, Mean, Rstd, stride_x, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(B + cols, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / N
    centred = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=0) / N + eps)
    tl.store(Mean + row, mean)
    tl.store(Rstd + row, rstd)
    tl.store(Y + row * N + cols, centred * rstd * w + b, mask=mask)


@triton.jit
def backward_kernel(
    DY,
    X,
    W,
    Mean,
    Rstd,
    DX,
    DW,
    DB,
    stride_x,
    M,
    N,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    rows = pid * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, BLOCK)
    col_mask = cols < N
    if BUG:
        rows = tl.minimum(rows, M - 1)
    row_mask = rows < M
    mask = row_mask[:, None] & col_mask[None, :]
    dense = rows[:, None] * N + cols[None, :]
    x = tl.load(X + rows[:, None] * stride_x + cols[None, :], mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(DY + dense, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=col_mask, other=0.0).to(tl.float32)
    mean = tl.load(Mean + rows, mask=row_mask, other=0.0)[:, None]
    rstd = tl.load(Rstd + rows, mask=row_mask, other=0.0)[:, None]
    xhat = tl.where(mask, (x - mean) * rstd, 0.0)
    wdy = w[None, :] * dy
    c1 = tl.sum(xhat * wdy, axis=1)[:, None] / N
    c2 = tl.sum(wdy, axis=1)[:, None] / N
    tl.store(DX + dense, (wdy - (xhat * c1 + c2)) * rstd, mask=mask)
    tl.store(DW + pid * N + cols, tl.sum(dy * xhat, axis=0), mask=col_mask)
    tl.store(DB + pid * N + cols, tl.sum(dy, axis=0), mask=col_mask)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps, bug):
        M, N = x.shape
        assert weight.shape == bias.shape == (N,)
        assert N <= 16384, "a row must fit in one block"
        if x.stride(1) != 1:
            x = x.contiguous()
        weight, bias = weight.contiguous(), bias.contiguous()
        y = x.new_empty(M, N)
        mean = x.new_empty(M, dtype=torch.float32)
        rstd = torch.empty_like(mean)
        block = triton.next_power_of_2(N)
        forward_kernel[(M,)](x, weight, bias, y, mean, rstd, x.stride(0), N, eps, BLOCK=block)
        ctx.save_for_backward(x, weight, mean, rstd)
        ctx.bug = bug
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        M, N = x.shape
        programs = triton.cdiv(M, ROWS)
        dx = x.new_empty(M, N)
        dw = x.new_empty(programs, N, dtype=torch.float32)
        db = torch.empty_like(dw)
        backward_kernel[(programs,)](
            dy.contiguous(),
            x,
            weight,
            mean,
            rstd,
            dx,
            dw,
            db,
            x.stride(0),
            M,
            N,
            ROWS=ROWS,
            BLOCK=triton.next_power_of_2(N),
            BUG=ctx.bug,
        )
        return dx, dw.sum(0).to(weight.dtype), db.sum(0).to(weight.dtype), None, None


def reference(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


CONTRACT = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("M N", range=(-100, 100)),
        "weight": fk.tensor("N", range=(-10, 10)),
        "bias": fk.tensor("N", range=(-10, 10)),
        "eps": fk.choice(1e-5, 1e-6),
    },
    "dims": {"M": (1, 64), "N": (2, 1024)},
    "grad": ["x", "weight", "bias"],
}


@fk.target(**CONTRACT)
def layer_norm_bwd(x, weight, bias, eps):
    return LayerNorm.apply(x, weight, bias, eps, False)


@fk.target(**CONTRACT)
def layer_norm_bwd_bug(x, weight, bias, eps):
    return LayerNorm.apply(x, weight, bias, eps, True)
