"""Backward pass of tanh-GELU(x + bias). The bias gradient is added up with float32 atomics.

Bug: tanh is computed as (exp(2u) - 1) / (exp(2u) + 1), which overflows to Inf / Inf.
Trigger: x + bias above about 10.1, which makes dx and that column's bias gradient NaN.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def bias_gelu_bwd_kernel(
    dy_ptr,
    x_ptr,
    bias_ptr,
    dx_ptr,
    dbias_ptr,
    M,
    N,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BUG: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    offs = rows[:, None] * N + cols[None, :]
    bias = tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)
    z = tl.load(x_ptr + offs, mask=mask, other=0.0).to(tl.float32) + bias[None, :]
    dy = tl.load(dy_ptr + offs, mask=mask, other=0.0).to(tl.float32)
    u = 0.7978845608028654 * z * (1.0 + 0.044715 * z * z)
    if BUG:
        e = tl.exp(2.0 * u)
        t = (e - 1.0) / (e + 1.0)
    else:
        t = 2.0 * tl.sigmoid(2.0 * u) - 1.0
    du = 0.7978845608028654 * (1.0 + 0.134145 * z * z)
    dx = dy * (0.5 * (1.0 + t) + 0.5 * z * (1.0 - t * t) * du)
    tl.store(dx_ptr + offs, dx, mask=mask)
    tl.atomic_add(dbias_ptr + cols, tl.sum(tl.where(mask, dx, 0.0), 0), mask=cols < N)


def launch(dy, x, bias, bug):
    assert dy.shape == x.shape and bias.shape == x.shape[1:]
    dy, x, bias = dy.contiguous(), x.contiguous(), bias.contiguous()
    M, N = x.shape
    dx = torch.empty_like(x)
    dbias = torch.zeros(N, dtype=torch.float32, device=x.device)
    bias_gelu_bwd_kernel[(triton.cdiv(M, 32), triton.cdiv(N, 128))](
        dy, x, bias, dx, dbias, M, N, BLOCK_M=32, BLOCK_N=128, BUG=bug
    )
    return dx, dbias.to(bias.dtype)


def reference(dy, x, bias):
    dz = torch.ops.aten.gelu_backward(dy.float(), x.float() + bias.float(), approximate="tanh")
    return dz.to(x.dtype), dz.sum(0).to(bias.dtype)


SPEC = {
    "reference": reference,
    "inputs": {
        "dy": fk.tensor("M N", range=(-10, 10)),
        "x": fk.tensor("M N", range=(-30, 30)),
        "bias": fk.tensor("N", range=(-5, 5)),
    },
    "dims": {"M": (1, 128), "N": (1, 512)},
}


@fk.target(**SPEC)
def fused_bias_gelu_bwd(dy, x, bias):
    return launch(dy, x, bias, False)


@fk.target(**SPEC)
def fused_bias_gelu_bwd_bug(dy, x, bias):
    return launch(dy, x, bias, True)
