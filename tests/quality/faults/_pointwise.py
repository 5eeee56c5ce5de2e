"""What the pointwise Triton faults have in common."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)


def grid(x):
    return (triton.cdiv(x.numel(), BLOCK.value),)


@triton.jit
def positions():
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load(ptr, at, n):
    return tl.load(ptr + at, at < n, 0.0).to(tl.float32)
