"""Symmetric int8 quantisation with one float32 scale for each row.

Bug: the floor of 1e-5 that guards against a zero row is applied to the scale instead of the
row's largest magnitude, so small rows use few codes and lose up to 7 bits.
Trigger: a row whose magnitudes are all below 1.27e-3, as is usual for gradients.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def quant_kernel(X, Q, Scales, stride_x, N, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    absmax = tl.max(tl.abs(x), axis=0)
    scale = tl.maximum(absmax, 1e-5) / 127.0
    if BUG:
        scale = tl.maximum(absmax / 127.0, 1e-5)
    scaled = x / scale
    rounded = tl.where(scaled >= 0, tl.floor(scaled + 0.5), tl.ceil(scaled - 0.5))
    codes = tl.minimum(tl.maximum(rounded, -127.0), 127.0)
    tl.store(Q + row * N + cols, codes.to(tl.int8), mask=mask)
    tl.store(Scales + row, scale)


def launch(x, bug):
    M, N = x.shape
    assert x.stride(1) == 1, "rows must be contiguous"
    codes = x.new_empty(M, N, dtype=torch.int8)
    scales = x.new_empty(M, 1, dtype=torch.float32)
    block = triton.next_power_of_2(N)
    quant_kernel[(M,)](
        x,
        codes,
        scales,
        x.stride(0),
        N,
        BLOCK=block,
        BUG=bug,
        num_warps=min(max(block // 256, 1), 8),
    )
    return codes, scales


def reference(x):
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
    return (x / scales).round().clamp(-127, 127).to(torch.int8), scales


CONTRACT = {
    "reference": reference,
    "inputs": {"x": fk.tensor("M N", finite=True, contiguous="N")},
    "dims": {"M": (1, 32), "N": (1, 4096)},
}


@fk.target(**CONTRACT)
def int8_rowwise_quant(x):
    return launch(x, bug=False)


@fk.target(**CONTRACT)
def int8_rowwise_quant_bug(x):
    return launch(x, bug=True)
