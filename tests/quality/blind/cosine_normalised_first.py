"""Cosine similarity as the dot product of unit vectors, with a closed-form backward."""

import torch
from _scaling import exponent, scaled

import fuzzkern as fk

EPS = 1e-12


def reference(a, b):
    norm_a = (a.square().sum(-1) + EPS).sqrt()
    norm_b = (b.square().sum(-1) + EPS).sqrt()
    return (a * b).sum(-1) / (norm_a * norm_b)


def normalise(x):
    """The unit vector, and the norm as `length * 2 ** e`."""
    e = exponent(x).clamp(min=0)
    x = scaled(x, -e)
    length = (x.square().sum(-1, keepdim=True) + scaled(EPS, -2 * e)).sqrt()
    return x / length, length, e


class Cosine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = normalise(a), normalise(b)
        cosine = (a[0] * b[0]).sum(-1, keepdim=True)
        ctx.save_for_backward(cosine, *a, *b)
        return cosine

    @staticmethod
    def backward(ctx, grad):
        cosine, a, a_length, a_e, b, b_length, b_e = ctx.saved_tensors
        e = exponent(grad)
        grad = scaled(grad, 1 - e)
        da = (grad * b - grad * cosine * a) / a_length
        db = (grad * a - grad * cosine * b) / b_length
        return scaled(da, e - 1 - a_e), scaled(db, e - 1 - b_e)


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M N"), "b": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 2048)},
    grad=["a", "b"],
    nominal={"M": 8, "N": 256},
)
def cosine_normalised_first(a, b):
    return Cosine.apply(a.float().contiguous(), b.float().contiguous()).squeeze(-1).to(a.dtype)
