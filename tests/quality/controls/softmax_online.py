"""Softmax from a running maximum and sum, with a closed-form backward."""

import torch
from _online_softmax import softmax_statistics

import fuzzkern as fk


def reference(x):
    return x.softmax(-1)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        peak, total = softmax_statistics(x, 256)
        y = (x - peak).exp() * total.reciprocal()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return y * (grad - (grad * y).flip(-1).sum(-1, keepdim=True))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 2048)},
    grad=["x"],
    nominal={"M": 8, "N": 512},
)
def softmax_online(x):
    return Softmax.apply(x.float()).to(x.dtype)
