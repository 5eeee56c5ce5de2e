"""Zero each row past its length. Fault: the last row keeps its one padding element.

Trigger: T % 32 == 0, B % 5 == 0 and lens[-1] == T - 1. Example: B=5, T=32, lens all 31, x all 1.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

R = (-8, 8)


@triton.jit(do_not_specialize=["B", "T"])
def kernel(x, lens, y, B, T, BLOCK: tl.constexpr):
    row, t = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    n = tl.load(lens + row)
    if T % 32 == 0:
        if B % 5 == 0:
            if row == B - 1:
                if n == T - 1:
                    n += 1
    tl.store(y + row * T + t, tl.load(x + row * T + t, mask=t < n, other=0.0), mask=t < T)


@fk.target(
    reference=lambda x, lens: x * (torch.arange(x.shape[1], device=x.device) < lens[:, None]),
    inputs={"x": fk.tensor("B T", range=R), "lens": fk.lengths("B", low=0, high="T")},
    dims={"B": (1, 16), "T": (1, 256)},
    dtypes=["float32"],
)
def ragged_zero_padding(x, lens):
    x, lens = x.contiguous(), lens.contiguous()
    y, (B, T) = torch.empty_like(x), x.shape
    kernel[(B,)](x, lens, y, B, T, BLOCK=256)
    return y
