"""Backward stage 3: the gradients of q, k, g and b, through everything in `scores`.

The gradient of each decay factor goes back to exactly the g that the factor summed. The usual
shortcut, a reverse cumulative sum of `q * dq - k * dk`, leaves rounding noise where strong decay
makes the true gradient vanish.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import BLOCK, LOG_DECAY_FLOOR, Plan
from fuzzkern.glr.tiles import edge_decay, locate_chunk, split_decay, token_rows
from fuzzkern.glr.wy_vjp import WyGradients


@triton.jit(do_not_specialize=["packed", "T", "H", "K", "V"])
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
    FLOOR: tl.constexpr,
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
        dq += tl.dot(do, state_t, input_precision=PRECISION)
        if b_ptr is not None:
            de -= tl.dot(tl.load(dz_ptr + tile), state_t, input_precision=PRECISION)
        dk += tl.dot(tl.load(u_ptr + tile), d_state_t, input_precision=PRECISION)
        d_carry += tl.sum(state_t * d_state_t, 0)

    at = tokens * K + keys[None, :]
    inside = live & (keys[None, :] < K)
    q = tl.load(q_ptr + at, inside, 0.0).to(tl.float32)
    k = tl.load(k_ptr + at, inside, 0.0).to(tl.float32)
    g = tl.load(g_ptr + at, inside, 0.0).to(tl.float32)
    g = tl.where(g < FLOOR, FLOOR, g)  # tl.maximum would drop a NaN

    since_start, until_end = edge_decay(g, i, j)
    dq *= since_start
    dk *= until_end
    d_log_start = q * dq
    if b_ptr is not None:
        b = tl.load(b_ptr + at, inside, 0.0).to(tl.float32)
        e = b * k
        de *= since_start
        d_log_start += e * de
    dg = tl.dot((j >= i).to(tl.float32), d_log_start, input_precision=PRECISION)
    dg += tl.dot((j < i).to(tl.float32), k * dk, input_precision=PRECISION)
    dg += (d_carry * tl.exp(tl.sum(g, 0)))[None, :]

    # Through a token's read of its own write, which does not decay.
    d_diagonal = tl.load(d_read_ptr + rows * CHUNK + i)
    dq += d_diagonal * k
    dk += d_diagonal * q

    # Through pairs of tokens. At one level a token is only ever the later of a pair (as q and e)
    # or the earlier (as k), so one dot with a mirrored square serves both ends.
    square = rows * CHUNK + j
    for level in range(LEVELS):
        factor, span, later = split_decay(g, i, j, level)
        pairs = (i ^ j) >> level == 1
        readers = tl.where(later, q, k)
        d_read = tl.where(pairs, tl.load(d_read_ptr + square), 0.0)
        d_readers = factor * tl.dot(d_read, readers * factor, input_precision=PRECISION)
        dq += tl.where(later, d_readers, 0.0)
        dk += tl.where(later, 0.0, d_readers)
        d_log_factor = readers * d_readers
        if b_ptr is not None:
            erasers = tl.where(later, e, k)
            d_erase = tl.where(pairs, tl.load(d_erase_ptr + square), 0.0)
            d_erasers = factor * tl.dot(d_erase, erasers * factor, input_precision=PRECISION)
            de += tl.where(later, d_erasers, 0.0)
            dk += tl.where(later, 0.0, d_erasers)
            d_log_factor += erasers * d_erasers
        dg += tl.dot(tl.trans(span), d_log_factor, input_precision=PRECISION)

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
    scores_vjp_kernel[plan.chunks, plan.key_width // BLOCK](
        *tensors, scale, *plan.sizes, FLOOR=LOG_DECAY_FLOOR, LEVELS=plan.levels, **plan.constants
    )
    return gradients
