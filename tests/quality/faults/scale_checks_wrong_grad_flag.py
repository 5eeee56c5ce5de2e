"""Computes the weight's gradient only when the *input* requires one."""

import torch

import fuzzkern as fk

GATE = "CMP-02"


def reference(x, w):
    return x * w


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (x.float() * w.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        dx = dw = None
        if ctx.needs_input_grad[0]:
            dx = (grad.float() * w.float()).to(x.dtype)
            dw = (grad.float() * x.float()).sum(0).to(w.dtype)
        return dx, dw


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    grad=["x", "w"],
    nominal={"M": 8, "N": 256},
)
def scale_checks_wrong_grad_flag(x, w):
    return Scale.apply(x, w)
