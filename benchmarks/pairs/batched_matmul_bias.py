"""Batched matrix product plus an optional bias, with tiles launched in groups of rows.

Bug: the last group of row tiles is taken to be full, so some output tiles are never written.
Trigger: a number of 32-row tiles that is not a multiple of 4, and more than 32 columns.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def bmm_kernel(
    A,
    B,
    Bias,
    C,
    M,
    N,
    K,
    stride_ab,
    stride_am,
    stride_ak,
    stride_bb,
    stride_bk,
    stride_bn,
    HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    BUG: tl.constexpr,
):
    pid = tl.program_id(0)
    batch = tl.program_id(1).to(tl.int64)
    per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first = (pid // per_group) * GROUP_M
    group_rows = tl.minimum(tl.cdiv(M, BLOCK_M) - first, GROUP_M)
    if BUG:
        group_rows = GROUP_M
    pid_m = first + (pid % per_group) % group_rows
    pid_n = (pid % per_group) // group_rows
    rows = (pid_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    cols = (pid_n * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    a_rows = A + batch * stride_ab + rows * stride_am
    b_cols = B + batch * stride_bb + cols * stride_bn
    acc = tl.zeros([BLOCK_M, BLOCK_N], dtype=tl.float32)
    for base in range(0, K, BLOCK_K):
        ks = (base + tl.arange(0, BLOCK_K)).to(tl.int64)
        a = tl.load(
            a_rows + ks[None, :] * stride_ak, mask=(rows < M) & (ks[None, :] < K), other=0.0
        )
        b = tl.load(
            b_cols + ks[:, None] * stride_bk, mask=(ks[:, None] < K) & (cols < N), other=0.0
        )
        acc = tl.dot(a, b, acc)
    if HAS_BIAS:
        acc += tl.load(Bias + cols, mask=cols < N, other=0.0).to(tl.float32)
    tl.store(C + (batch * M + rows) * N + cols, acc, mask=(rows < M) & (cols < N))


def launch(a, b, bias, bug):
    (batches, M, K), N = a.shape, b.shape[2]
    assert b.shape[:2] == (batches, K), "incompatible shapes"
    assert a.dtype == b.dtype
    if bias is not None:
        assert bias.shape == (N,)
        bias = bias.contiguous()
    c = a.new_empty(batches, M, N)
    grid = (triton.cdiv(M, 32) * triton.cdiv(N, 32), batches)
    bmm_kernel[grid](
        a,
        b,
        bias,
        c,
        M,
        N,
        K,
        *a.stride(),
        *b.stride(),
        HAS_BIAS=bias is not None,
        BLOCK_M=32,
        BLOCK_N=32,
        BLOCK_K=32,
        GROUP_M=4,
        BUG=bug,
    )
    return c


def reference(a, b, bias):
    return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)


CONTRACT = {
    "reference": reference,
    "inputs": {
        "a": fk.tensor("B M K", finite=True),
        "b": fk.tensor("B K N", finite=True),
        "bias": fk.tensor("N", finite=True, optional=True),
    },
    "dims": {"B": (1, 4), "M": (1, 160), "N": (1, 128), "K": (1, 128)},
    "precision": {"float32": "tf32"},
}


@fk.target(**CONTRACT)
def batched_matmul_bias(a, b, bias):
    return launch(a, b, bias, bug=False)


@fk.target(**CONTRACT)
def batched_matmul_bias_bug(a, b, bias):
    return launch(a, b, bias, bug=True)
