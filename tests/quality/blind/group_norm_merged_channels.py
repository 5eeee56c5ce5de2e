"""Group norm whose variance is merged from each channel's moments, with a closed-form backward."""

import torch
from _scaling import exponent, from_median, scaled

import fuzzkern as fk

EPS = 1e-5


def reference(x, w, b, groups):
    grouped = x.reshape(x.shape[0], groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    normed = centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt()
    return normed.reshape(x.shape) * w[:, None] + b[:, None]


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, groups):
        grouped = x.view(x.shape[0], groups, -1)
        e = exponent(grouped).clamp(min=0)
        shifted = from_median(scaled(grouped, -e))
        channels = shifted.unflatten(-1, (-1, x.shape[-1]))
        means = channels.mean(-1)
        within = (channels - means[..., None]).square().mean(-1)
        mean = means.mean(-1, keepdim=True)
        variance = (within + (means - mean).square()).mean(-1, keepdim=True)
        # A constant group has only EPS under the root, and scaling would round that to zero.
        e = e.masked_fill(variance == 0, 0)
        rstd = (variance + scaled(EPS, -2 * e)).rsqrt()
        normed = (shifted - mean) * rstd
        ctx.save_for_backward(normed, rstd, e, w)
        return normed.view_as(x) * w[:, None] + b[:, None]

    @staticmethod
    def backward(ctx, grad):
        normed, rstd, e, w = ctx.saved_tensors
        grad = grad.contiguous()
        # grad * w can pass float32's range though dx does not, so the exponents are added apart.
        grad_e, w_e = exponent(grad[..., None])[..., 0], exponent(w[:, None])
        product = (scaled(grad, -grad_e) * scaled(w[:, None], -w_e)).view_as(normed)
        product_e = (grad_e + w_e).view_as(normed).masked_fill(product == 0, -300)
        top = product_e.amax(-1, keepdim=True)
        dnormed = scaled(product, (product_e - top).clamp(min=-300))
        dcentred = (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * rstd
        dx = scaled(dcentred - dcentred.mean(-1, keepdim=True), (top - e).clamp(min=-300))
        dw = (grad * normed.view_as(grad)).sum(-1).sum(0)
        return dx.view_as(grad), dw, grad.sum(-1).sum(0), None


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("B 4*C L"),
        "w": fk.tensor("4*C"),
        "b": fk.tensor("4*C"),
        "groups": fk.choice(2, 1, 4),
    },
    dims={"B": (1, 4), "C": (1, 8), "L": (1, 128)},
    grad=["x", "w", "b"],
    nominal={"B": 2, "C": 4, "L": 32},
)
def group_norm_merged_channels(x, w, b, groups):
    return GroupNorm.apply(x.float().contiguous(), w.float(), b.float(), groups).to(x.dtype)
