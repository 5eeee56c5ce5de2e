"""Forward stage 3: carry the state through the chunks, first to last.

For each chunk:

    u = wy_v - wy_e S
    o = scale * (q_in S + read u)
    S = carry * S + k_out^T u
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import Plan
from fuzzkern.glr.scores import Scores
from fuzzkern.glr.tiles import locate_sequence, product, token_rows


@triton.jit(do_not_specialize=["packed", "T", "H", "key_dim", "value_dim"])
def state_scan_kernel(
    read_ptr: tl.tensor,
    q_in_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    wy_e_ptr: tl.tensor,
    wy_v_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    final_ptr: tl.tensor,
    states_ptr: tl.tensor,
    u_ptr: tl.tensor,
    scale: tl.tensor,
    bounds_ptr: tl.tensor,
    packed: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    value_width: tl.tensor,
    key_dim: tl.tensor,
    value_dim: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    owner = tl.program_id(0).to(tl.int64)
    head = owner % H
    first, end, slot = locate_sequence(owner // H, bounds_ptr, packed, T, CHUNK)
    values = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    key_row = tl.arange(0, KEY_WIDTH)[None, :]
    key_column = tl.arange(0, KEY_WIDTH)[:, None]
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]

    state_at = (owner * key_dim + key_column) * value_dim + values
    in_state = (key_column < key_dim) & (values < value_dim)
    state = tl.load(initial_ptr + state_at, in_state, 0.0)

    count = tl.cdiv(end - first, CHUNK)
    for chunk in range(count):
        index = (slot + chunk) * H + head
        rows = index * CHUNK + i
        key_tile = rows * KEY_WIDTH + key_row
        value_tile = rows * value_width + values
        state_rows = index * KEY_WIDTH + key_column
        tl.store(states_ptr + state_rows * value_width + values, state)

        u = tl.load(wy_v_ptr + value_tile)
        if wy_e_ptr is not None:
            wy_e = tl.load(wy_e_ptr + key_tile, key_row < K, 0.0)
            u -= product(wy_e, state, PRECISION)
        tl.store(u_ptr + value_tile, u)

        q_in = tl.load(q_in_ptr + key_tile, key_row < K, 0.0)
        o = product(q_in, state, PRECISION)
        o += product(tl.load(read_ptr + rows * CHUNK + j), u, PRECISION)
        tokens, live = token_rows(first + chunk * CHUNK, end, head, H, CHUNK)
        tl.store(o_ptr + tokens * V + values, o * scale, live & (values < V))

        k_out = tl.load(k_out_ptr + key_tile, key_row < K, 0.0)
        state *= tl.load(carry_ptr + state_rows, key_column < K, 0.0)
        state += product(tl.trans(k_out), u, PRECISION)
        state = tl.where(in_state, state, 0.0)  # padding times Inf would be NaN

    tl.store(final_ptr + state_at, state, in_state)


def state_scan(
    plan: Plan, scores: Scores, wy_e: Tensor | None, wy_v: Tensor, initial: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `o`, the final state, the state at the start of each chunk, and `u`."""
    o = torch.empty(*plan.value_shape[:3], plan.value_pitch, dtype=plan.dtype, device=plan.device)
    final = torch.empty_like(initial)
    states = plan.workspace(plan.key_width, plan.value_width)
    u = plan.workspace(plan.chunk, plan.value_width)
    inputs = (scores.read, scores.q_in, scores.k_out, scores.carry, wy_e, wy_v, initial)
    outputs = (o, final, states, u)
    state_scan_kernel[plan.scan_grid](*inputs, *outputs, scale, *plan.scan_sizes, **plan.constants)
    return outputs
