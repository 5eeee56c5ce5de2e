"""Uses the upstream gradient as scratch space."""

import torch

import fuzzkern as fk

GATE = "MEM-03"


def reference(x, w):
    return x * w


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        grad = grad.contiguous()
        dx = grad * w
        return dx, grad.mul_(x).sum(0)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    grad=["x", "w"],
    nominal={"M": 8, "N": 256},
)
def backward_overwrites_upstream(x, w):
    return Scale.apply(x.float(), w.float()).to(x.dtype)
