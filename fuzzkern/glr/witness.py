"""The kernels' algorithm in plain PyTorch, stage for stage and under the same names.

A fuzzer adds rounding noise to this to learn how much error the algorithm explains. The backward
is therefore written out: autograd's would be equal in exact arithmetic, but cancel differently.

Tensors are `[chunk, B * H, token, channel]`, with a leading axis for the level where there is one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuzzkern.glr.plan import LOG_DECAY_FLOOR


def chunk_scan(
    size: int, q: Tensor, k: Tensor, g: Tensor, e: Tensor | None, wv: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The unscaled outputs and the final state, in chunks of `size` tokens."""
    (B, T, H, K), V = k.shape, wv.shape[-1]
    count = -(-T // size)

    def by_chunk(x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, 0, 0, count * size - T))
        return x.unflatten(1, (count, size)).permute(1, 0, 3, 2, 4).flatten(1, 2)

    inputs = (None if x is None else by_chunk(x) for x in (q, k, g, e, wv))
    o, state = _Chunks.apply(*inputs, state.reshape(B * H, K, V))
    o = o.unflatten(1, (B, H)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :T]
    return o, state.view(B, H, K, V)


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
        ctx: Any, q: Tensor, k: Tensor, g: Tensor, e: Tensor | None, wv: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        masks = ctx.masks = _Masks(g)

        # scores
        g = g.masked_fill(g < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR)
        since_start = (masks.since_start @ g).exp()
        until_end = (masks.until_end @ g).exp()
        carry = g.sum(-2).exp()[..., None]
        factor = (masks.span @ g).exp()
        q_in, k_out = q * since_start, k * until_end
        written = (k * factor).mT
        pairs = masks.pairs & masks.later
        read = torch.where(pairs, (q * factor) @ written, 0).sum(0)
        read = torch.where(masks.diagonal, (q * k).sum(-1, keepdim=True), read)

        # wy
        inverse, wy_e, wy_v = None, None, wv
        if e is not None:
            corners = torch.where(pairs, (e * factor) @ written, 0)
            inverse = torch.where(masks.diagonal, 1, -corners[0])
            for level in range(1, len(corners)):
                corner = inverse @ corners[level] @ inverse
                inverse = torch.where(pairs[level], -corner, inverse)
            wy_e, wy_v = inverse @ (e * since_start), inverse @ wv

        # state_scan
        starts, writes = [], []
        for n in range(len(g)):
            starts.append(state)
            writes.append(wy_v[n] if wy_e is None else wy_v[n] - wy_e[n] @ state)
            state = carry[n] * state + k_out[n].mT @ writes[-1]
        states, u = torch.stack(starts), torch.stack(writes)

        decays = (since_start, until_end, carry, factor)
        ctx.save_for_backward(q, k, e, read, q_in, k_out, inverse, wy_e, states, u, *decays)
        return q_in @ states + read @ u, state

    @staticmethod
    def backward(ctx: Any, do: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        q, k, e, read, q_in, k_out, inverse, wy_e, states, u, *decays = ctx.saved_tensors
        since_start, until_end, carry, factor = decays
        masks = ctx.masks

        # reverse_scan
        du_from_o, d_state_from_o = read.mT @ do, q_in.mT @ do
        d_ends, d_writes = [], []
        for n in reversed(range(len(do))):
            d_ends.append(d_state)
            d_writes.append(du_from_o[n] + k_out[n] @ d_state)
            d_state = carry[n] * d_state + d_state_from_o[n]
            if wy_e is not None:
                d_state = d_state - wy_e[n].mT @ d_writes[-1]
        d_states, du = torch.stack(d_ends[::-1]), torch.stack(d_writes[::-1])

        # wy_vjp
        dz = du if inverse is None else inverse.mT @ du

        # scores_vjp
        def through_scores(x: Tensor, d_y: Tensor) -> tuple[Tensor, ...]:
            """From the gradient of what `x` reads, to those of `x`, k, g and the diagonal."""
            dx = since_start * (d_y @ states.mT)
            d_square = d_y @ u.mT
            d_square = torch.where(masks.lower, d_square, d_square.mT)
            ends = torch.where(masks.later, x, k)
            d_ends = factor * (torch.where(masks.pairs, d_square, 0) @ (ends * factor))
            return (
                dx + torch.where(masks.later, d_ends, 0).sum(0),
                torch.where(masks.later, 0, d_ends).sum(0),
                masks.since_start.mT @ (x * dx) + (masks.span.mT @ (ends * d_ends)).sum(0),
                d_square.diagonal(dim1=-2, dim2=-1)[..., None],
            )

        dq, dk, dg, d_diagonal = through_scores(q, do)
        dk_out = until_end * (u @ d_states.mT)
        dq, dk = dq + d_diagonal * k, dk + d_diagonal * q + dk_out
        dg = dg + masks.until_end.mT @ (k * dk_out)
        dg = dg + (carry * (states * d_states).sum(-1, keepdim=True)).mT
        if e is None:
            return dq, dk, dg, None, dz, d_state
        de, dk_erased, dg_erased, _ = through_scores(e, -dz)
        return dq, dk + dk_erased, dg + dg_erased, de, dz, d_state
