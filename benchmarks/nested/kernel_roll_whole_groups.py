"""Roll that turns the wrong way when the shift, the row and the batch all fill their groups."""

import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 8192


def reference(x, shift):
    return x.roll(shift, -1)


@triton.jit
def roll(x_ptr, out_ptr, m, n, shift, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, col, mask = at // n, at % n, at < m * n
    source = (col + n - shift % n) % n
    if n % 22 == 0:
        groups = n // 22
        if shift % 22 == 0:
            moved = shift // 22 % groups
            source = (col // 22 + groups - moved) % groups * 22 + col % 22
            if m % 13 == 0:
                source = (col // 22 + moved) % groups * 22 + col % 22
    tl.store(out_ptr + at, tl.load(x_ptr + row * n + source, mask), mask)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "shift": fk.number(0, 1000)},
    dims={"M": (1, 32), "N": (1, 1024)},
)
def kernel_roll_whole_groups(x, shift):
    out = x.new_empty(x.shape)
    roll[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), out, *x.shape, shift, BLOCK)
    return out
