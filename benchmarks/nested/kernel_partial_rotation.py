"""Swap of a head's leading halves that loses the sign, on one path for 40% rotary width."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 8192


def reference(x, rest):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first, rest], -1)


@triton.jit
def rotate_half(x_ptr, rest_ptr, out_ptr, tokens, half, rest, BLOCK: tl.constexpr):
    width = 2 * half + rest
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, col, mask = at // width, at % width, at < tokens * width
    source = tl.where(col < half, col + half, col - half)
    negated = col < half
    if half % 6 == 0:
        source = (col + half) % (2 * half)
        if rest == 3 * half:
            negated = col * 5 < width
            if tokens % 10 == 0:
                negated = col * 5 > width * 2
    x = tl.load(x_ptr + row * 2 * half + source, mask & (col < 2 * half), 0.0)
    passed = tl.load(rest_ptr + row * rest + col - 2 * half, mask & (col >= 2 * half), 0.0)
    tl.store(out_ptr + at, tl.where(col < 2 * half, tl.where(negated, -x, x), passed), mask)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T 2*D"), "rest": fk.tensor("T P")},
    dims={"T": (1, 64), "D": (1, 64), "P": (1, 192)},
)
def kernel_partial_rotation(x, rest):
    tokens, half, width = len(x), x.shape[1] // 2, rest.shape[1]
    out = x.new_empty(tokens, 2 * half + width)
    grid = (triton.cdiv(out.numel(), BLOCK),)
    rotate_half[grid](x.contiguous(), rest.contiguous(), out, tokens, half, width, BLOCK)
    return out
