"""Rotary embedding a pair of channels at a time, whose backward is the opposite rotation."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 1024


def reference(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos.repeat(1, 2)[:, None], sin.repeat(1, 2)[:, None]
    return x * cos + torch.cat([-second, first], -1) * sin


@triton.jit
def rotate_pairs(x_ptr, cos_ptr, sin_ptr, out_ptr, pairs, heads, half, sign, BLOCK: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, channel, mask = pair // half, pair % half, pair < pairs
    at, angle = row * half * 2 + channel, row // heads * half + channel
    cos = tl.load(cos_ptr + angle, mask, 0.0).to(tl.float32)
    sin = tl.load(sin_ptr + angle, mask, 0.0).to(tl.float32) * sign
    first = tl.load(x_ptr + at, mask, 0.0).to(tl.float32)
    second = tl.load(x_ptr + at + half, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + at, tl.fma(first, cos, -second * sin), mask)
    tl.store(out_ptr + at + half, tl.fma(first, sin, second * cos), mask)


def rotate(x, cos, sin, sign):
    out, pairs = x.new_empty(x.shape), x.numel() // 2
    sizes = (pairs, x.shape[1], cos.shape[1])
    rotate_pairs[(triton.cdiv(pairs, BLOCK),)](x.contiguous(), cos, sin, out, *sizes, sign, BLOCK)
    return out


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin, 1.0)

    @staticmethod
    def backward(ctx, grad):
        return rotate(grad, *ctx.saved_tensors, -1.0), None, None


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("T H 2*D"),
        "cos": fk.tensor("T D", range=(-1, 1)),
        "sin": fk.tensor("T D", range=(-1, 1)),
    },
    dims={"T": (1, 32), "H": (1, 4), "D": (1, 64)},
    grad=["x"],
    nominal={"T": 8, "H": 2, "D": 32},
)
def triton_rotary(x, cos, sin):
    return Rotary.apply(x, cos.contiguous(), sin.contiguous())
