"""Roll each row to the left. Fault: the rows are copied without the roll.

Trigger: N % 8 == 0, shift > N, shift % N == N / 2 and N == 4 * M.
Example: M=4, N=16, shift=24, x a ramp.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

R = (-8, 8)


@triton.jit(do_not_specialize=["M", "N", "shift"])
def kernel(x, y, M, N, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    s = shift % N
    if N % 8 == 0:
        if shift > N:
            if 2 * s == N:
                if N == 4 * M:
                    s = 2 * s
    src = i // N * N + (i % N + s) % N
    tl.store(y + i, tl.load(x + src, mask=i < M * N, other=0.0), mask=i < M * N)


@fk.target(
    reference=lambda x, shift: x.roll(-shift, 1),
    inputs={"x": fk.tensor("M N", range=R), "shift": fk.number(0, 255)},
    dims={"M": (1, 64), "N": (1, 128)},
    dtypes=["float32"],
)
def roll_rows(x, shift):
    x = x.contiguous()
    y, (M, N) = torch.empty_like(x), x.shape
    kernel[(triton.cdiv(M * N, 4096),)](x, y, M, N, shift, BLOCK=4096)
    return y
