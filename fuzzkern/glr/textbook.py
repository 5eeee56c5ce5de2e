"""Each member of the family as its own paper states it, token by token, in any floating dtype.

Nothing here goes through GDN-2, so these also check how `members` restricts it. Each function has
its operator's signature. `fused=True` moves the loop over tokens into one float64 Triton kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuzzkern.glr.diagonal_scan import diagonal_scan
from fuzzkern.glr.packing import each_sequence, read_lengths
from fuzzkern.glr.token_scan import token_scan

Results = tuple[Tensor, Tensor]
STEEPEST_ROOT = 1000.0
"""Where Griffin's code clips the derivative of the square root."""


def linear_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Results:
    """S = S + k v^T."""
    return _attention(_decayed_sum, q, k, v, v.new_ones(*v.shape[:3], 1), **options)


def ssd(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Results:
    """S = exp(g) S + k v^T, with one g a head."""
    return _attention(_decayed_sum, q, k, v, g.exp()[..., None], **options)


def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Results:
    """S = diag(exp(g)) S + k v^T."""
    return _attention(_decayed_sum, q, k, v, g.exp(), **options)


def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> Results:
    """S = (I - beta k k^T) exp(g) S + beta k v^T, with one g a head."""
    return _attention(_delta_rule, q, k, v, g.exp()[..., None], beta[..., None], **options)


def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Results:
    """S = (I - beta k k^T) diag(exp(g)) S + beta k v^T."""
    return _attention(_delta_rule, q, k, v, g.exp(), beta[..., None], **options)


def rg_lru(
    x: Tensor,
    i: Tensor,
    g: Tensor,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    fused: bool = False,
) -> Results:
    """h = a h + sqrt(1 - a^2) (i x), with a = exp(g)."""

    def sequence(x: Tensor, i: Tensor, g: Tensor, state: Tensor) -> Results:
        h = _scan(g.exp(), _InputScale.apply(g) * (i * x), state, fused)
        return h, h[:, -1].clone()

    return _by_sequence(sequence, (x, i, g), x, x.shape[2:], initial_state, cu_seqlens)


class _InputScale(torch.autograd.Function):
    """sqrt(1 - exp(g)^2), with the root's derivative clipped."""

    @staticmethod
    def forward(ctx: Any, g: Tensor) -> Tensor:
        ctx.save_for_backward(g)
        return (-(g + g).expm1()).sqrt()

    @staticmethod
    def backward(ctx: Any, d_root: Tensor) -> Tensor:
        (g,) = ctx.saved_tensors
        slope = (0.5 * (g + g).expm1().abs().rsqrt()).clamp(max=STEEPEST_ROOT)
        return d_root * slope * -2 * (g + g).exp()


def _attention(
    rule: Callable[..., Results],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *gates: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    fused: bool = False,
) -> Results:
    """o = scale S^T q, where `rule` makes S."""
    (H, K), V = k.shape[2:], v.shape[-1]
    sequence = partial(rule, fused=fused)
    o, final = _by_sequence(sequence, (q, k, v, *gates), v, (H, K, V), initial_state, cu_seqlens)
    return (K**-0.5 if scale is None else scale) * o, final


def _by_sequence(
    sequence: Callable[..., Results],
    tokens: tuple[Tensor, ...],
    like: Tensor,
    state_shape: tuple[int, ...],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Results:
    """Runs the batch, or each packed sequence alone. The outputs are shaped as `like`."""
    lengths = None if cu_seqlens is None else read_lengths(cu_seqlens, like.shape[1])
    if initial is None:
        initial = like.new_zeros(len(like if lengths is None else lengths), *state_shape)

    def run(*tensors: Tensor) -> Results:
        cast = [x.to(like.dtype) for x in tensors]
        return sequence(*cast) if cast[0].shape[1] else (like[:, :0].clone(), cast[-1].clone())

    return each_sequence(run, tokens, initial, lengths) if lengths else run(*tokens, initial)


def _scan(decay: Tensor, write: Tensor, state: Tensor, fused: bool) -> Tensor:
    """The state after each token."""
    if fused:
        return diagonal_scan(decay, write, state)
    states = []
    for kept, written in zip(decay.unbind(1), write.unbind(1), strict=True):
        state = kept * state + written
        states.append(state)
    return torch.stack(states, 1)


def _decayed_sum(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, state: Tensor, fused: bool
) -> Results:
    write = k[..., None] * v[..., None, :]
    states = _scan(decay[..., None], write, state, fused)
    return (q[..., None, :] @ states).squeeze(-2), states[:, -1]


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor, fused: bool
) -> Results:
    """A step of gradient descent on |S^T k - v|^2 / 2, at the rate beta."""
    if fused:
        return token_scan(q, k, decay.expand_as(k), beta * k, beta * v, state)
    columns = (decay[..., None], (beta * k)[..., None], k[..., None, :], v[..., None, :])
    states = []
    for kept, step, key, value in zip(*(x.unbind(1) for x in columns), strict=True):
        state = kept * state
        state = state + step * (value - key @ state)
        states.append(state)
    return (q[..., None, :] @ torch.stack(states, 1)).squeeze(-2), state
