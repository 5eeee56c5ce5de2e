"""SwiGLU with a sigmoid that never takes `exp` of a positive number, and a closed-form backward."""

import torch
import torch.nn.functional as F

import fuzzkern as fk


def reference(gate, up):
    return F.silu(gate) * up


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        small = (-gate.abs()).exp()
        sigmoid = torch.where(gate < 0, small, 1) / (1 + small)
        ctx.save_for_backward(gate, up, sigmoid)
        return gate * sigmoid * up

    @staticmethod
    def backward(ctx, grad):
        gate, up, sigmoid = ctx.saved_tensors
        slope = sigmoid * (1 + gate * (1 - sigmoid))
        return grad * up * slope, grad * (gate * sigmoid)


@fk.target(
    reference=reference,
    inputs={"gate": fk.tensor("M N"), "up": fk.tensor("M N")},
    dims={"M": (0, 16), "N": (1, 512)},
    grad=["gate", "up"],
    nominal={"M": 8, "N": 64},
)
def swiglu_closed_form(gate, up):
    return SwiGLU.apply(gate.float(), up.float()).to(gate.dtype)
