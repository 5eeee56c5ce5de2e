"""Row variance from the sum and the sum of squares, after rescaling and a shift to the median."""

import torch
from _scaling import exponent, from_median, scaled

import fuzzkern as fk


def reference(x, correction):
    centred = x - x.mean(-1, keepdim=True)
    return centred.square().sum(-1) / (x.shape[-1] - correction)


class Variance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, correction):
        e, ctx.count = exponent(x), x.shape[-1] - correction
        shifted = from_median(scaled(x, -e))
        total = shifted.sum(-1, keepdim=True)
        mean = total / x.shape[-1]
        ctx.save_for_backward(shifted - mean, e)
        spread = shifted.square().sum(-1, keepdim=True) - total * mean
        return scaled(spread / ctx.count, 2 * e)

    @staticmethod
    def backward(ctx, grad):
        centred, e = ctx.saved_tensors
        grad_e = exponent(grad)
        dcentred = centred * (scaled(grad, -grad_e) * (2 / ctx.count))
        return scaled(dcentred - dcentred.mean(-1, keepdim=True), e + grad_e), None


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "correction": fk.choice(1, 0)},
    dims={"M": (1, 16), "N": (2, 2048)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def variance_shifted(x, correction):
    return Variance.apply(x.float().contiguous(), correction).squeeze(-1).to(x.dtype)
