"""Add bias[col % G] to each row. Fault: the bias is subtracted.

Trigger: N % 48 == 0, M > N, M % 16 == 5 and G == 3. Example: M=53, N=48, G=3, bias all 1.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

R = (-8, 8)


@triton.jit(do_not_specialize=["M", "N", "G"])
def kernel(x, bias, y, M, N, G, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    b = tl.load(bias + i % N % G)
    if N % 48 == 0:
        if M > N:
            if M % 16 == 5:
                if G == 3:
                    b = -b
    tl.store(y + i, tl.load(x + i, mask=i < M * N, other=0.0) + b, mask=i < M * N)


@fk.target(
    reference=lambda x, bias: x + bias[torch.arange(x.shape[1], device=x.device) % len(bias)],
    inputs={"x": fk.tensor("M N", range=R), "bias": fk.tensor("G", range=R)},
    dims={"M": (1, 128), "N": (1, 150), "G": (1, 12)},
    dtypes=["float32"],
)
def grouped_bias_add(x, bias):
    x, bias = x.contiguous(), bias.contiguous()
    y, (M, N) = torch.empty_like(x), x.shape
    kernel[(triton.cdiv(M * N, 4096),)](x, bias, y, M, N, len(bias), BLOCK=4096)
    return y
