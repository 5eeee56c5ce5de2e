"""A matrix-vector product that splits K across programs and adds their parts with float32 atomics.

Bug: a split's length is K // SPLIT_K rounded up to a block, so the splits may not cover K.
Trigger: K is no multiple of SPLIT_K while K // SPLIT_K is a multiple of 64, such as K = 257.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def gemv_kernel(
    W,
    X,
    ACC,
    N,
    K,
    stride_wn,
    SPLIT_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BUG: tl.constexpr,
):
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    share = K // SPLIT_K if BUG else tl.cdiv(K, SPLIT_K)
    span = tl.cdiv(share, BLOCK_K) * BLOCK_K
    begin = tl.program_id(1) * span
    end = tl.minimum(begin + span, K)
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(begin, end, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + k, mask=k < end, other=0.0).to(tl.float32)
        w = tl.load(
            W + n[:, None] * stride_wn + k[None, :],
            mask=(n[:, None] < N) & (k[None, :] < end),
            other=0.0,
        )
        acc += w.to(tl.float32) * x[None, :]
    tl.atomic_add(ACC + n, tl.sum(acc, axis=1), mask=n < N, sem="relaxed")


def launch(weight, x, bug):
    N, K = weight.shape
    assert x.shape == (K,) and x.dtype == weight.dtype
    assert x.is_contiguous() and (K == 1 or weight.stride(1) == 1)
    split_k = 4 if K >= 256 else 1
    acc = torch.zeros(N, dtype=torch.float32, device=x.device)
    gemv_kernel[(triton.cdiv(N, 32), split_k)](
        weight, x, acc, N, K, weight.stride(0), SPLIT_K=split_k, BLOCK_N=32, BLOCK_K=64, BUG=bug
    )
    return acc.to(x.dtype)


def reference(weight, x):
    return weight @ x


SPEC = {
    "reference": reference,
    "inputs": {
        "weight": fk.tensor("N K", range=(-10, 10), contiguous="K"),
        "x": fk.tensor("K", range=(-10, 10), contiguous=True),
    },
    "dims": {"N": (1, 128), "K": (1, 2048)},
}


@fk.target(**SPEC)
def gemv_split_k(weight, x):
    return launch(weight, x, bug=False)


@fk.target(**SPEC)
def gemv_split_k_bug(weight, x):
    return launch(weight, x, bug=True)
