"""Backward stage 1, the reverse-state scan: carry dS through the chunks, last to first.

For each chunk, with `do` already multiplied by the scale:

    du = read^T do + k_out dS
    dS = carry * dS + q_in^T do - wy_e^T du
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import Plan
from fuzzkern.glr.scores import Scores
from fuzzkern.glr.tiles import locate_sequence, product, token_rows


@triton.jit(do_not_specialize=["packed", "T", "H", "key_dim", "value_dim"])
def reverse_scan_kernel(
    read_ptr: tl.tensor,
    q_in_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    wy_e_ptr: tl.tensor,
    do_ptr: tl.tensor,
    d_final_ptr: tl.tensor,
    d_initial_ptr: tl.tensor,
    d_states_ptr: tl.tensor,
    du_ptr: tl.tensor,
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
    d_state = tl.load(d_final_ptr + state_at, in_state, 0.0)

    count = tl.cdiv(end - first, CHUNK)
    for step in range(count):
        chunk = count - 1 - step
        index = (slot + chunk) * H + head
        rows = index * CHUNK + i
        key_tile = rows * KEY_WIDTH + key_row
        state_rows = index * KEY_WIDTH + key_column
        tl.store(d_states_ptr + state_rows * value_width + values, d_state)

        tokens, live = token_rows(first + chunk * CHUNK, end, head, H, CHUNK)
        do = tl.load(do_ptr + tokens * V + values, live & (values < V), 0.0).to(tl.float32) * scale

        read = tl.load(read_ptr + rows * CHUNK + j)
        du = product(tl.trans(read), do, PRECISION)
        k_out = tl.load(k_out_ptr + key_tile, key_row < K, 0.0)
        du += product(k_out, d_state, PRECISION)
        tl.store(du_ptr + rows * value_width + values, du)

        d_state *= tl.load(carry_ptr + state_rows, key_column < K, 0.0)
        q_in = tl.load(q_in_ptr + key_tile, key_row < K, 0.0)
        d_state += product(tl.trans(q_in), do, PRECISION)
        if wy_e_ptr is not None:
            wy_e = tl.load(wy_e_ptr + key_tile, key_row < K, 0.0)
            d_state -= product(tl.trans(wy_e), du, PRECISION)
        d_state = tl.where(in_state, d_state, 0.0)  # padding times Inf would be NaN

    tl.store(d_initial_ptr + state_at, d_state, in_state)


def reverse_scan(
    plan: Plan, scores: Scores, wy_e: Tensor | None, do: Tensor, d_final: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the initial state, of the state at each chunk's end, and of `u`."""
    d_initial = torch.empty_like(d_final)
    d_states = plan.workspace(plan.key_width, plan.value_width)
    du = plan.workspace(plan.chunk, plan.value_width)
    inputs = (scores.read, scores.q_in, scores.k_out, scores.carry, wy_e, do, d_final)
    outputs = (d_initial, d_states, du)
    reverse_scan_kernel[plan.scan_grid](
        *inputs, *outputs, scale, *plan.scan_sizes, **plan.constants
    )
    return outputs
