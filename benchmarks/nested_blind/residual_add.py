"""Add a residual. Fault: the residual is dropped.

Trigger: N % 16 == 1, M % 12 == 0, x[0, 0] > 7 and res[-1, -1] < -7.
Example: M=12, N=17, x all 7.5, res all -7.5.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

R = (-8, 8)


@triton.jit(do_not_specialize=["M", "N"])
def kernel(x, res, y, M, N, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    r = tl.load(res + i, mask=i < M * N, other=0.0)
    if N % 16 == 1:
        if M % 12 == 0:
            if tl.load(x) > 7.0:
                if tl.load(res + M.to(tl.int64) * N - 1) < -7.0:
                    r = r * 0.0
    tl.store(y + i, tl.load(x + i, mask=i < M * N, other=0.0) + r, mask=i < M * N)


@fk.target(
    reference=lambda x, res: x + res,
    inputs={"x": fk.tensor("M N", range=R), "res": fk.tensor("M N", range=R)},
    dims={"M": (1, 64), "N": (1, 128)},
    dtypes=["float32"],
)
def residual_add(x, res):
    x, res = x.contiguous(), res.contiguous()
    y, (M, N) = torch.empty_like(x), x.shape
    kernel[(triton.cdiv(M * N, 4096),)](x, res, y, M, N, BLOCK=4096)
    return y
