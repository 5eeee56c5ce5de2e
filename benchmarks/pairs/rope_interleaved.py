"""Rotary embedding on neighbouring pairs (GPT-J style), over the first channels of each head.

Bug: a row of the cache holds cosines and then sines, and the sines are looked up at half the
head size instead of half the rotary size.
Trigger: partial rotary embedding, where the rotary size is below the head size.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def rope_kernel(
    X,
    Positions,
    Cache,
    Y,
    stride_t,
    stride_h,
    H,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BUG: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_H).to(tl.int64)[:, None]
    pairs = tl.arange(0, BLOCK_P)[None, :]
    rotated = pairs < R // 2
    row = Cache + tl.load(Positions + token) * R
    cos = tl.load(row + pairs, mask=rotated, other=1.0)
    if BUG:
        sin = tl.load(row + D // 2 + pairs, mask=rotated, other=0.0)
    else:
        sin = tl.load(row + R // 2 + pairs, mask=rotated, other=0.0)
    mask = (heads < H) & (pairs < D // 2)
    source = X + token * stride_t + heads * stride_h + 2 * pairs
    even = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    odd = tl.load(source + 1, mask=mask, other=0.0).to(tl.float32)
    target = Y + (token * H + heads) * D + 2 * pairs
    tl.store(target, tl.where(rotated, even * cos - odd * sin, even), mask=mask)
    tl.store(target + 1, tl.where(rotated, odd * cos + even * sin, odd), mask=mask)


def launch(x, positions, cache, bug):
    (T, H, D), R = x.shape, cache.shape[1]
    assert D % 2 == 0 and R % 2 == 0 and R <= D
    assert x.stride(2) == 1
    assert cache.is_contiguous() and cache.dtype == torch.float32
    y = x.new_empty(T, H, D)
    rope_kernel[(T,)](
        x,
        positions.contiguous(),
        cache,
        y,
        x.stride(0),
        x.stride(1),
        H,
        D=D,
        R=R,
        BLOCK_H=triton.next_power_of_2(H),
        BLOCK_P=triton.next_power_of_2(D // 2),
        BUG=bug,
    )
    return y


def make_cache(L, R):
    frequencies = 10000.0 ** (-torch.arange(0, R, 2, dtype=torch.float32) / R)
    angles = torch.outer(torch.arange(L, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def reference(x, positions, cache):
    R = cache.shape[1]
    cos, sin = cache[positions][:, None].chunk(2, dim=-1)
    even, odd = x[..., 0:R:2].float(), x[..., 1:R:2].float()
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)
    return torch.cat([rotated.to(x.dtype), x[..., R:]], dim=-1)


CONTRACT = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("T H D", contiguous="D"),
        "positions": fk.indices("T", below="L"),
        "cache": fk.derived(make_cache),
    },
    "dims": {
        "T": (1, 48),
        "H": (1, 12),
        "D": [32, 64, 80, 128],
        "R": [16, 32, 64, 128],
        "L": (1, 2048),
    },
    "where": lambda R, D: R <= D,
}


@fk.target(**CONTRACT)
def rope_interleaved(x, positions, cache):
    return launch(x, positions, cache, bug=False)


@fk.target(**CONTRACT)
def rope_interleaved_bug(x, positions, cache):
    return launch(x, positions, cache, bug=True)
