"""The backward scales every row by the first row's upstream gradient."""

import torch
import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "CMP-02"


def reference(x):
    return x.square().sum(-1)


@triton.jit
def loss_backward(x_ptr, grad_ptr, dx_ptr, n):
    at = positions()
    tl.store(dx_ptr + at, load(x_ptr, at, n) * tl.load(grad_ptr).to(tl.float32) * 2, at < n)


class SquaredLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.float().square().sum(-1).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        loss_backward[grid(x)](x, grad.contiguous(), dx, x.numel())
        return dx


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def triton_loss_uniform_upstream(x):
    return SquaredLoss.apply(x.contiguous())
