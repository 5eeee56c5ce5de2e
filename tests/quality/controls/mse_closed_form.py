"""Mean squared error, scaled first and summed by columns, with a closed-form backward."""

import torch

import fuzzkern as fk


def reference(x, y):
    return (x - y).square().mean()


class MeanSquaredError(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        error = x - y
        ctx.save_for_backward(error)
        return (error * (error / error.numel())).sum(0).sum()

    @staticmethod
    def backward(ctx, grad):
        (error,) = ctx.saved_tensors
        dx = error * (grad / error.numel()) * 2
        return dx, -dx


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "y": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 256)},
    grad=["x", "y"],
    nominal={"M": 16, "N": 64},
)
def mse_closed_form(x, y):
    return MeanSquaredError.apply(x.float(), y.float()).to(x.dtype)
