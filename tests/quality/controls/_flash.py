"""FlashAttention's arithmetic: the backward pass has only the output and each row's log-sum-exp."""

import math

import torch


def future(q):
    position = torch.arange(q.shape[-2], device=q.device)
    return position[:, None] < position


def scores(q, k):
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future(q), -math.inf)


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        base_two = scores(q.float(), k.float()) * math.log2(math.e)
        peak = base_two.amax(-1, keepdim=True)
        weights = (base_two - peak).exp2()
        total = weights.sum(-1, keepdim=True)
        out = (weights @ v.float() / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, peak * math.log(2) + total.log())
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, lse, wide = (tensor.float() for tensor in (*ctx.saved_tensors, grad))
        p = (scores(q, k) - lse).exp()
        ds = p * (wide @ v.mT - (out * wide).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return tuple(tensor.to(grad.dtype) for tensor in (ds @ k, ds.mT @ q, p.mT @ wide))
