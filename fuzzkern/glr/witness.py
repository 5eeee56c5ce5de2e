"""The kernels' algorithm in plain PyTorch, stage for stage and under the same names.

A fuzzer adds rounding noise to this to learn how much error the algorithm explains. The backward
is therefore written out: autograd's would be equal in exact arithmetic, but cancel differently.

Tensors are `[chunk, B * H, token, channel]`, with a leading axis for the level where there is one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuzzkern.glr.plan import LOG_DECAY_FLOOR, chunk_size


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One chunk at a time. Both results have the dtype of `v`."""
    B, T, H, K = k.shape
    V = v.shape[-1]
    scale = K**-0.5 if scale is None else scale
    state = v.new_zeros(B, H, K, V) if initial_state is None else initial_state.to(v.dtype)
    if T == 0:
        return v.clone(), state.clone()

    size = chunk_size(T)
    count = -(-T // size)

    def by_chunk(x: Tensor) -> Tensor:
        x = F.pad(x.to(v.dtype), (0, 0, 0, 0, 0, count * size - T))
        return x.unflatten(1, (count, size)).permute(1, 0, 3, 2, 4).flatten(1, 2)

    inputs = map(by_chunk, (q, k, g, b * k, w * v))
    o, state = _Chunks.apply(*inputs, state.reshape(B * H, K, V))
    o = o.unflatten(1, (B, H)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :T]
    return scale * o, state.view(B, H, K, V)


class _Masks:
    """The token masks of `tiles.split_decay` and `tiles.edge_decay`, for every level at once."""

    def __init__(self, like: Tensor) -> None:
        size = like.shape[-2]
        j = torch.arange(size, device=like.device)
        i = j[:, None]
        level = j[: size.bit_length() - 1].view(-1, 1, 1, 1, 1)
        self.diagonal = i == j
        self.lower = j <= i
        self.later = (i >> level) & 1 == 1
        self.pairs = (i ^ j) >> level == 1
        self.span = ((i >> level == j >> level) & (self.later == self.lower)).to(like.dtype)
        self.since_start = self.lower.to(like.dtype)
        self.until_end = (j > i).to(like.dtype)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, g: Tensor, e: Tensor, wv: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        masks = ctx.masks = _Masks(g)

        # scores
        g = g.masked_fill(g < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR)
        since_start = (masks.since_start @ g).exp()
        until_end = (masks.until_end @ g).exp()
        carry = g.sum(-2).exp()[..., None]
        factor = (masks.span @ g).exp()
        q_in, e_in, k_out = q * since_start, e * since_start, k * until_end
        written = (k * factor).mT
        pairs = masks.pairs & masks.later
        read = torch.where(pairs, (q * factor) @ written, 0).sum(0)
        read = torch.where(masks.diagonal, (q * k).sum(-1, keepdim=True), read)
        corners = torch.where(pairs, (e * factor) @ written, 0)

        # wy
        inverse = torch.where(masks.diagonal, 1, -corners[0])
        for level in range(1, len(corners)):
            corner = inverse @ corners[level] @ inverse
            inverse = torch.where(pairs[level], -corner, inverse)
        wy_e, wy_v = inverse @ e_in, inverse @ wv

        # state_scan
        starts, writes = [], []
        for n in range(len(g)):
            starts.append(state)
            writes.append(wy_v[n] - wy_e[n] @ state)
            state = carry[n] * state + k_out[n].mT @ writes[-1]
        states, u = torch.stack(starts), torch.stack(writes)

        decays = (since_start, until_end, carry, factor)
        ctx.save_for_backward(q, k, e, read, q_in, k_out, inverse, wy_e, states, u, *decays)
        return q_in @ states + read @ u, state

    @staticmethod
    def backward(ctx: Any, do: Tensor, d_state: Tensor) -> tuple[Tensor, ...]:
        q, k, e, read, q_in, k_out, inverse, wy_e, states, u, *decays = ctx.saved_tensors
        since_start, until_end, carry, factor = decays
        masks = ctx.masks

        # reverse_scan
        du_from_o, d_state_from_o = read.mT @ do, q_in.mT @ do
        d_ends, d_writes = [], []
        for n in reversed(range(len(do))):
            d_ends.append(d_state)
            d_writes.append(du_from_o[n] + k_out[n] @ d_state)
            d_state = carry[n] * d_state + d_state_from_o[n] - wy_e[n].mT @ d_writes[-1]
        d_states, du = torch.stack(d_ends[::-1]), torch.stack(d_writes[::-1])

        # wy_vjp
        dz = inverse.mT @ du
        d_read, d_erase = do @ u.mT, -dz @ u.mT
        d_read = torch.where(masks.lower, d_read, d_read.mT)
        d_erase = torch.where(masks.lower, d_erase, d_erase.mT)

        # scores_vjp, through the state
        dq = since_start * (do @ states.mT)
        de = since_start * (-dz @ states.mT)
        dk = until_end * (u @ d_states.mT)
        dg = masks.since_start.mT @ (q * dq + e * de) + masks.until_end.mT @ (k * dk)
        dg = dg + (carry * (states * d_states).sum(-1, keepdim=True)).mT

        # scores_vjp, through pairs of tokens
        d_diagonal = d_read.diagonal(dim1=-2, dim2=-1)[..., None]
        readers, erasers = torch.where(masks.later, q, k), torch.where(masks.later, e, k)
        d_readers = factor * (torch.where(masks.pairs, d_read, 0) @ (readers * factor))
        d_erasers = factor * (torch.where(masks.pairs, d_erase, 0) @ (erasers * factor))
        dq = dq + d_diagonal * k + torch.where(masks.later, d_readers, 0).sum(0)
        de = de + torch.where(masks.later, d_erasers, 0).sum(0)
        dk = dk + d_diagonal * q + torch.where(masks.later, 0, d_readers + d_erasers).sum(0)
        dg = dg + (masks.span.mT @ (readers * d_readers + erasers * d_erasers)).sum(0)
        return dq, dk, dg, de, dz, d_state
