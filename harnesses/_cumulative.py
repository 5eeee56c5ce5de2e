"""The usual chunked GDN-2 in plain PyTorch: the witness for flash-linear-attention and lethe.

Each decay is the exp of a difference of cumulative sums of g. So a strong decay costs the later
ones of its chunk their low bits, and the gradient of g is a difference of terms that stay large
when it vanishes. Tensors are `[B, H, chunk, token, channel]`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuzzkern.glr.packing import each_sequence, read_lengths
from fuzzkern.glr.plan import LOG_DECAY_FLOOR

CHUNK = 64


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor | None,
    w: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes what `fuzzkern.glr.gdn2` takes."""
    (B, T, H, K), V = k.shape, v.shape[-1]
    lengths = None if cu_seqlens is None else read_lengths(cu_seqlens, T)
    if initial_state is None:
        initial_state = v.new_zeros(len(lengths) if lengths else B, H, K, V)
    erase = None if b is None else b.reshape(B, T, H, -1) * k
    write = v if w is None else w.reshape(B, T, H, -1) * v
    tokens = (q * (K**-0.5 if scale is None else scale), k, g.reshape(B, T, H, -1), erase, write)
    if lengths is None:
        return _sequence(*tokens, initial_state)
    return each_sequence(_sequence, tokens, initial_state, lengths)


def _sequence(
    q: Tensor, k: Tensor, g: Tensor, erase: Tensor | None, write: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    T = k.shape[1]
    if T == 0:
        return write, state
    size = min(CHUNK, 1 << (T - 1).bit_length())

    def by_chunk(x: Tensor) -> Tensor:
        return F.pad(x.transpose(1, 2), (0, 0, 0, -T % size)).unflatten(2, (-1, size))

    q, k, g, u = map(by_chunk, (q, k, _Floor.apply(g), write))
    lower = torch.ones(size, size, dtype=torch.bool, device=k.device).tril()
    total = g.cumsum(-2)
    last = total[..., -1:, :]
    between = torch.where(lower[..., None], total[..., None, :] - total[..., None, :, :], 0).exp()

    def scores(x: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return (x @ k.mT) * between[..., 0]
        return ((between * k[..., None, :, :]) @ x[..., None])[..., 0]

    wy = None
    if erase is not None:
        erase = by_chunk(erase)
        inverse = _Inverse.apply(scores(erase).tril(-1))
        wy, u = inverse @ (erase * total.exp()), inverse @ u
    k_out, carry = k * (last - total).exp(), last.exp().mT
    starts, writes = [], []
    for n in range(k.shape[2]):
        starts.append(state)
        writes.append(u[:, :, n] if wy is None else u[:, :, n] - wy[:, :, n] @ state)
        state = carry[:, :, n] * state + k_out[:, :, n].mT @ writes[-1]
    o = (q * total.exp()) @ torch.stack(starts, 2) + scores(q).tril() @ torch.stack(writes, 2)
    return o.flatten(2, 3)[:, :, :T].transpose(1, 2), state


class _Floor(torch.autograd.Function):
    """Keeps the sums exact enough in float64, as a witness must be, and changes no decay. The
    gradient passes, because the kernels' is not 0 there either."""

    @staticmethod
    def forward(ctx: Any, g: Tensor) -> Tensor:
        return g.clamp(min=LOG_DECAY_FLOOR)

    @staticmethod
    def backward(ctx: Any, dg: Tensor) -> Tensor:
        return dg


class _Inverse(torch.autograd.Function):
    """(I + A)^-1 for a strictly lower A, by joining ever larger diagonal blocks."""

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        j = torch.arange(a.shape[-1], device=a.device)
        i = j[:, None]
        inverse = torch.where(i == j, 1, torch.where(i ^ j == 1, -a, 0))
        for level in range(1, len(j).bit_length() - 1):
            corner = ((i ^ j) >> level == 1) & (j < i)
            inverse = torch.where(corner, -inverse @ torch.where(corner, a, 0) @ inverse, inverse)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, d_inverse: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return -inverse.mT @ d_inverse @ inverse.mT
