"""The textbook layer norm, and its closed-form backward for any way of taking the moments."""

import torch

EPS = 1e-5


def reference(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt() * w + b


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, moments):
        mean, variance = moments(x)
        rstd = (variance + EPS).rsqrt()
        normed = (x - mean) * rstd
        ctx.save_for_backward(normed, rstd, w)
        return normed * w + b

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, w = ctx.saved_tensors
        dnormed = grad * w
        along = (dnormed / w.numel() * normed).sum(-1, keepdim=True)
        dcentred = (dnormed - normed * along) * rstd
        dx = dcentred - dcentred.mean(-1, keepdim=True)
        return dx, (grad * normed).sum(0), grad.sum(0), None
