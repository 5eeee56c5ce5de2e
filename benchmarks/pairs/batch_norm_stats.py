"""Batch-norm statistics: each channel's float32 mean and inverse standard deviation.

Each lane runs Welford's update, and the lanes are merged at the end.

Bug: the merge weights every lane's mean equally, whatever number of elements it saw.
Trigger: more than one block of elements in a channel, with a last block that is not full.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def stats_kernel(
    x_ptr,
    mean_ptr,
    invstd_ptr,
    stride_b,
    stride_c,
    stride_l,
    L,
    total,
    eps,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    channel = tl.program_id(0).to(tl.int64)
    count = tl.zeros([BLOCK], tl.float32)
    mean = tl.zeros([BLOCK], tl.float32)
    m2 = tl.zeros([BLOCK], tl.float32)
    for start in range(0, total, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(tl.int64)
        mask = offs < total
        ptrs = x_ptr + channel * stride_c + (offs // L) * stride_b + (offs % L) * stride_l
        x = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
        count += mask.to(tl.float32)
        delta = tl.where(mask, x - mean, 0.0)
        mean += delta / tl.maximum(count, 1.0)
        m2 += delta * (x - mean)
    weight = count
    if BUG:
        weight = tl.minimum(count, 1.0)
    final_mean = tl.sum(mean * weight, 0) / tl.sum(weight, 0)
    spread = mean - final_mean
    var = tl.sum(m2 + count * spread * spread, 0) / total
    tl.store(mean_ptr + channel, final_mean)
    tl.store(invstd_ptr + channel, tl.rsqrt(var + eps))


def launch(x, eps, bug):
    B, C, L = x.shape
    assert B * L > 1, "expected more than one value per channel"
    mean = torch.empty(C, dtype=torch.float32, device=x.device)
    invstd = torch.empty_like(mean)
    stats_kernel[(C,)](x, mean, invstd, *x.stride(), L, B * L, eps, BLOCK=512, BUG=bug)
    return mean, invstd


def reference(x, eps):
    var, mean = torch.var_mean(x.float(), dim=(0, 2), correction=0)
    return mean, torch.rsqrt(var + eps)


SPEC = {
    "reference": reference,
    "inputs": {"x": fk.tensor("B C L", range=(-1000, 1000)), "eps": fk.choice(1e-5, 1e-3)},
    "dims": {"B": (1, 16), "C": (1, 16), "L": (1, 256)},
    "where": lambda B, L: B * L > 1,
}


@fk.target(**SPEC)
def batch_norm_stats(x, eps):
    return launch(x, eps, False)


@fk.target(**SPEC)
def batch_norm_stats_bug(x, eps):
    return launch(x, eps, True)
