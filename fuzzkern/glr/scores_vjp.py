"""Backward stage 3: the gradients of q, k, g and b, through everything in `scores`.

The gradient of each decay factor goes back to exactly the g that the factor summed. The usual
shortcut, a reverse cumulative sum of `q * dq - k * dk`, leaves rounding noise where strong decay
makes the true gradient vanish.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import BLOCK, Plan
from fuzzkern.glr.tiles import (
    are_split,
    decay_over,
    half_span,
    load_log_decay,
    locate_chunk,
    ones_at,
    product,
    span_sums,
    token_rows,
)
from fuzzkern.glr.wy_vjp import WyGradients


@triton.jit(do_not_specialize=["packed", "T", "H"])
def scores_vjp_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    g_ptr: tl.tensor,
    b_ptr: tl.tensor,
    states_ptr: tl.tensor,
    u_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    d_read_ptr: tl.tensor,
    d_erase_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    db_ptr: tl.tensor,
    scale: tl.tensor,
    bounds_ptr: tl.tensor,
    packed: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    key_width: tl.tensor,
    value_width: tl.tensor,
    LEVELS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    keys = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first, end = locate_chunk(index // H, bounds_ptr, packed, T, CHUNK)
    if first >= end:
        return
    tokens, live = token_rows(first, end, index % H, H, CHUNK)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    rows = index * CHUNK + i
    EXACT: tl.constexpr = PRECISION != "tf32"

    # Through the state: the gradients of q_in, e_in, k_out and carry.
    dq = tl.full((CHUNK, BLOCK), 0.0, tl.float32)
    de = tl.full((CHUNK, BLOCK), 0.0, tl.float32)
    dk = tl.full((CHUNK, BLOCK), 0.0, tl.float32)
    d_carry = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, value_width, BLOCK):
        values = start + tl.arange(0, BLOCK)[None, :]
        tile = rows * value_width + values
        state_tile = (index * key_width + keys[:, None]) * value_width + values
        state_t = tl.trans(tl.load(states_ptr + state_tile))
        d_state_t = tl.trans(tl.load(d_states_ptr + state_tile))
        do = tl.load(do_ptr + tokens * V + values, live & (values < V), 0.0).to(tl.float32) * scale
        dq += product(do, state_t, PRECISION)
        if b_ptr is not None:
            de -= product(tl.load(dz_ptr + tile), state_t, PRECISION)
        dk += product(tl.load(u_ptr + tile), d_state_t, PRECISION)
        d_carry += tl.sum(state_t * d_state_t, 0)

    at = tokens * K + keys[None, :]
    inside = live & (keys[None, :] < K)
    q = tl.load(q_ptr + at, inside, 0.0).to(tl.float32)
    k = tl.load(k_ptr + at, inside, 0.0).to(tl.float32)
    g = load_log_decay(g_ptr + at, inside)

    before, after = ones_at(j <= i), ones_at(j > i)
    since_start, until_end = decay_over(before, g), decay_over(after, g)
    dq *= since_start
    dk *= until_end
    d_log_start = q * dq
    if b_ptr is not None:
        b = tl.load(b_ptr + at, inside, 0.0).to(tl.float32)
        e = b * k
        de *= since_start
        d_log_start += e * de
    dg = span_sums(tl.trans(before), d_log_start, EXACT)
    dg += span_sums(tl.trans(after), k * dk, EXACT)
    dg += (d_carry * tl.exp(tl.sum(g.to(tl.float32), 0)))[None, :]

    # Through a token's read of its own write, which does not decay.
    d_diagonal = tl.load(d_read_ptr + rows * CHUNK + i)
    dq += d_diagonal * k
    dk += d_diagonal * q

    # Through pairs of tokens. At one level a token is only ever the later of a pair (as q and e)
    # or the earlier (as k), so one dot with a mirrored square serves both ends.
    square = rows * CHUNK + j
    for level in range(LEVELS):
        span = half_span(i, j, level)
        factor = decay_over(span, g)
        later = (i >> level & 1) == 1
        pairs = are_split(i, j, level)
        # Whole vectors around the pairs. Unmasked, both squares would stay in registers and spill.
        near = i // 4 >> level == j // 4 >> level
        written = k * factor
        readers = tl.where(later, q * factor, written)
        d_read = tl.where(pairs, tl.load(d_read_ptr + square, near, 0.0), 0.0)
        d_readers = product(d_read, readers, PRECISION)
        d_log_factor = readers * d_readers
        d_readers *= factor
        dq += tl.where(later, d_readers, 0.0)
        dk += tl.where(later, 0.0, d_readers)
        if b_ptr is not None:
            erasers = tl.where(later, e * factor, written)
            d_erase = tl.where(pairs, tl.load(d_erase_ptr + square, near, 0.0), 0.0)
            d_erasers = product(d_erase, erasers, PRECISION)
            d_log_factor += erasers * d_erasers
            d_erasers *= factor
            de += tl.where(later, d_erasers, 0.0)
            dk += tl.where(later, 0.0, d_erasers)
        dg += span_sums(tl.trans(span), d_log_factor, EXACT)

    if b_ptr is not None:
        dk += de * b
        tl.store(db_ptr + at, de * k, inside)
    tl.store(dq_ptr + at, dq, inside)
    tl.store(dk_ptr + at, dk, inside)
    tl.store(dg_ptr + at, dg, inside)


def scores_vjp(
    plan: Plan,
    q_k_g_b: tuple[Tensor, Tensor, Tensor, Tensor | None],
    states: Tensor,
    u: Tensor,
    d_states: Tensor,
    do: Tensor,
    wy: WyGradients,
    scale: float,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of q, k, g and b."""
    gradients = tuple(None if x is None else torch.empty_like(x) for x in q_k_g_b)
    tensors = (*q_k_g_b, states, u, d_states, do, wy.dz, wy.d_read, wy.d_erase, *gradients)
    scores_vjp_kernel[plan.chunks, triton.cdiv(plan.key_dim, BLOCK)](
        *tensors, scale, *plan.sizes, LEVELS=plan.levels, **plan.constants
    )
    return gradients
