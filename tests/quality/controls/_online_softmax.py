"""Softmax statistics and attention, a block of columns at a time."""

import math

import torch


def shift_for(peak):
    """What to subtract before `exp`: the running maximum, or 0 while everything is -inf."""
    return peak.masked_fill(peak == -math.inf, 0)


def softmax_statistics(x, block):
    """Each row's maximum, and its sum of `exp(x - maximum)`."""
    peak = torch.full_like(x[..., :1], -math.inf)
    total = torch.zeros_like(peak)
    for tile in x.split(block, -1):
        previous, peak = peak, torch.maximum(peak, tile.amax(-1, keepdim=True))
        shift = shift_for(peak)
        total = total * (previous - shift).exp() + (tile - shift).exp().sum(-1, keepdim=True)
    return peak, total


class OnlineAttention(torch.autograd.Function):
    """Attention in one pass over the keys; `hidden` marks the scores that are masked out."""

    @staticmethod
    def forward(ctx, q, k, v, hidden):
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf)
        peak = torch.full_like(scores[..., :1], -math.inf)
        total = torch.zeros_like(peak)
        out = q.new_zeros(*q.shape[:-1], v.shape[-1])
        for tile, values in zip(scores.split(32, -1), v.split(32, -2), strict=True):
            previous, peak = peak, torch.maximum(peak, tile.amax(-1, keepdim=True))
            shift = shift_for(peak)
            kept, weights = total * (previous - shift).exp(), (tile - shift).exp()
            total = kept + weights.sum(-1, keepdim=True)
            # Normalising at each step keeps the accumulator as small as the values.
            divisor = total.masked_fill(total == 0, 1)
            out = out * (kept / divisor) + (weights / divisor) @ values
        ctx.save_for_backward(q, k, v, hidden, (scores - peak).exp() / total)
        return out.masked_fill(total == 0, math.nan)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, hidden, p = ctx.saved_tensors
        dp = grad @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True))
        ds = ds.masked_fill(hidden, 0) * q.shape[-1] ** -0.5
        return ds @ k, ds.mT @ q, p.mT @ grad, None
