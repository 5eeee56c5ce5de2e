"""GeGLU with the tanh approximation, on a fused gate and up projection.

Bug: tanh is computed as (exp(2z) - 1) / (exp(2z) + 1), which overflows to Inf / Inf.
Trigger: a gate value above about 10 gives NaN.
"""

import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def geglu_kernel(X, Y, stride_x, D, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < D
    gate = tl.load(X + row * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(X + row * stride_x + D + cols, mask=mask, other=0.0).to(tl.float32)
    z = 0.7978845608028654 * (gate + 0.044715 * gate * gate * gate)
    if BUG:
        e = tl.exp(2.0 * z)
        tanh = (e - 1.0) / (e + 1.0)
    else:
        tanh = 2.0 * tl.sigmoid(2.0 * z) - 1.0
    tl.store(Y + row * D + cols, 0.5 * gate * (1.0 + tanh) * up, mask=mask)


def launch(x, bug):
    assert x.shape[1] % 2 == 0
    assert x.stride(1) == 1, "the last dimension must be contiguous"
    M, D = x.shape[0], x.shape[1] // 2
    y = x.new_empty(M, D)
    block = min(1024, triton.next_power_of_2(D))
    geglu_kernel[(M, triton.cdiv(D, block))](x, y, x.stride(0), D, BLOCK=block, BUG=bug)
    return y


def reference(x):
    gate, up = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


CONTRACT = {
    "reference": reference,
    "inputs": {"x": fk.tensor("M 2*D", finite=True, contiguous="2*D")},
    "dims": {"M": (1, 32), "D": (1, 2048)},
}


@fk.target(**CONTRACT)
def geglu(x):
    return launch(x, bug=False)


@fk.target(**CONTRACT)
def geglu_bug(x):
    return launch(x, bug=True)
