"""RMS norm with a closed-form backward."""

import torch

import fuzzkern as fk


def reference(x, w, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps):
        rms = ((x * (x / w.numel())).sum(-1, keepdim=True) + eps).sqrt()
        normed = x / rms
        ctx.save_for_backward(normed, rms, w)
        return normed * w

    @staticmethod
    def backward(ctx, grad):
        normed, rms, w = ctx.saved_tensors
        dnormed = grad * w
        along = (dnormed / w.numel() * normed).sum(-1, keepdim=True)
        return (dnormed - normed * along) / rms, (grad * normed).sum(0), None


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N"), "eps": fk.choice(1e-6, 1e-5)},
    dims={"M": (0, 16), "N": (1, 2048)},
    grad=["x", "w"],
    nominal={"M": 8, "N": 256},
)
def rms_norm_closed_form(x, w, eps):
    return RMSNorm.apply(x.float(), w.float(), eps).to(x.dtype)
