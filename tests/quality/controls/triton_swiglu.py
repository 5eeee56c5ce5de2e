"""SwiGLU, with a backward that recomputes the sigmoid."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 1024


def reference(gate, up):
    return F.silu(gate) * up


@triton.jit
def swiglu_forward(gate_ptr, up_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < n, 0.0).to(tl.float32)
    up = tl.load(up_ptr + at, at < n, 0.0).to(tl.float32)
    tl.store(out_ptr + at, gate * tl.sigmoid(gate) * up, at < n)


@triton.jit
def swiglu_backward(gate_ptr, up_ptr, grad_ptr, dgate_ptr, dup_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < n, 0.0).to(tl.float32)
    up = tl.load(up_ptr + at, at < n, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + at, at < n, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_ptr + at, grad * up * (sigmoid * (1 + gate * (1 - sigmoid))), at < n)
    tl.store(dup_ptr + at, grad * (gate * sigmoid), at < n)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        out, n = torch.empty_like(gate), gate.numel()
        swiglu_forward[(triton.cdiv(n, BLOCK),)](gate, up, out, n, BLOCK)
        return out

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        dgate, dup, n = torch.empty_like(gate), torch.empty_like(up), gate.numel()
        swiglu_backward[(triton.cdiv(n, BLOCK),)](gate, up, grad.contiguous(), dgate, dup, n, BLOCK)
        return dgate, dup


@fk.target(
    reference=reference,
    inputs={"gate": fk.tensor("M N"), "up": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 512)},
    grad=["gate", "up"],
    nominal={"M": 8, "N": 64},
)
def triton_swiglu(gate, up):
    return SwiGLU.apply(gate.contiguous(), up.contiguous())
