"""The backward takes the sigmoid of x instead of beta times x."""

import torch
import torch.nn.functional as F

import fuzzkern as fk

GATE = "CMP-02"
BETA = 2.0


def reference(x):
    return F.softplus(x, beta=BETA)


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x, beta=BETA)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def softplus_backward_forgets_beta(x):
    return Softplus.apply(x.float()).to(x.dtype)
