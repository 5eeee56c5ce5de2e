"""Logsumexp of each block, then of the blocks' results."""

import math

import torch
import torch.nn.functional as F

import fuzzkern as fk


def reference(x):
    return x.logsumexp(-1)


def logsumexp(x):
    peak = x.amax(-1, keepdim=True)
    shift = peak.masked_fill(peak.isinf(), 0)
    return (x - shift).exp().sum(-1).log() + shift.squeeze(-1)


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        padded = F.pad(x, (0, -x.shape[-1] % 64), value=-math.inf)
        y = logsumexp(logsumexp(padded.unflatten(-1, (-1, 64))))
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad[:, None] * (x - y[:, None]).exp()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 2048)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def logsumexp_blocked(x):
    return LogSumExp.apply(x.float()).to(x.dtype)
