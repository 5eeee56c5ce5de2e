"""The loop of `reference.recurrent` in float64 Triton, with the backward that autograd gives it.

    decayed = decay * S
    u = write - erase^T decayed
    S = decayed + key u^T
    o = query^T S

Every product is one that the eager loop forms too, so NaN and Inf land in the same places. A padded
lane may hold anything, and is masked out of each sum.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fuzzkern.glr.packing import count_sequences, safe_bounds
from fuzzkern.glr.plan import MAX_CHANNELS

# Value channels a program. Time goes to the latency of each token, so narrow programs are faster,
# but each one writes its own share of the key channels' gradients.
COLUMNS = 8

_SIZES = ["T", "H", "K", "V"]
# The caller's tensors can be misaligned, and each mix of alignments would be compiled anew.
_TOKENS = ["query_ptr", "key_ptr", "decay_ptr", "erase_ptr"]


@triton.jit
def masked_sum(x: tl.tensor, live: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(live, x, 0.0), AXIS, keep_dims=True)


@triton.jit
def tokens_of(bounds_ptr: tl.tensor, T: tl.tensor, H: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first row of this program's sequence and head, and the sequence's length."""
    program = tl.program_id(0).to(tl.int64)
    if bounds_ptr is None:
        start, length = program // H * T, T
    else:
        start = tl.load(bounds_ptr + program // H)
        length = (tl.load(bounds_ptr + program // H + 1) - start).to(tl.int32)
    return start * H + program % H, length


@triton.jit(
    do_not_specialize=[*_SIZES, "keep"],
    do_not_specialize_on_alignment=[*_TOKENS, "write_ptr", "initial_ptr"],
)
def token_scan_forward(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    erase_ptr: tl.tensor,
    write_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    u_ptr: tl.tensor,
    final_ptr: tl.tensor,
    history_ptr: tl.tensor,
    keep: tl.tensor,
    bounds_ptr: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    keys = tl.arange(0, ROWS)[:, None]
    values = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_value = keys < K, values < V
    live, cell = is_key & is_value, keys * V + values
    first, length = tokens_of(bounds_ptr, T, H)

    state = tl.load(initial_ptr + sequence * K * V + cell, live, 0.0)
    for time in range(length):
        token = first + H.to(tl.int64) * time
        key_at, value_at = token * K + keys, token * V + values
        query = tl.load(query_ptr + key_at, is_key, 0.0)
        key = tl.load(key_ptr + key_at, is_key, 0.0)
        decay = tl.load(decay_ptr + key_at, is_key, 0.0)
        u = tl.load(write_ptr + value_at, is_value, 0.0)
        tl.store(history_ptr + token * K * V + cell, state, live & (keep != 0))

        decayed = decay * state
        if erase_ptr is not None:
            u -= masked_sum(tl.load(erase_ptr + key_at, is_key, 0.0) * decayed, live, 0)
        state = decayed + key * u
        tl.store(o_ptr + value_at, masked_sum(query * state, live, 0), is_value)
        tl.store(u_ptr + value_at, u, is_value)
    tl.store(final_ptr + sequence * K * V + cell, state, live)


@triton.jit(
    do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_TOKENS, "do_ptr", "d_final_ptr"]
)
def token_scan_backward(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    erase_ptr: tl.tensor,
    u_ptr: tl.tensor,
    history_ptr: tl.tensor,
    do_ptr: tl.tensor,
    d_final_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    d_write_ptr: tl.tensor,
    d_initial_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    keys = tl.arange(0, ROWS)[:, None]
    values = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_key, is_value = keys < K, values < V
    live, cell = is_key & is_value, keys * V + values
    first, length = tokens_of(bounds_ptr, T, H)
    size = (tl.num_programs(0) if bounds_ptr is None else H).to(tl.int64) * T * K
    share_ptr = shares_ptr + 4 * size * tl.program_id(1)

    d_state = tl.load(d_final_ptr + sequence * K * V + cell, live, 0.0)
    for step in range(length):
        token = first + H.to(tl.int64) * (length - 1 - step)
        key_at, value_at = token * K + keys, token * V + values
        query = tl.load(query_ptr + key_at, is_key, 0.0)
        key = tl.load(key_ptr + key_at, is_key, 0.0)
        decay = tl.load(decay_ptr + key_at, is_key, 0.0)
        u = tl.load(u_ptr + value_at, is_value, 0.0)
        do = tl.load(do_ptr + value_at, is_value, 0.0)
        before = tl.load(history_ptr + token * K * V + cell, live, 0.0)

        decayed = decay * before
        d_state += query * do
        du = masked_sum(d_state * key, live, 0)
        d_decayed = d_state
        if erase_ptr is not None:
            d_decayed -= tl.load(erase_ptr + key_at, is_key, 0.0) * du
            tl.store(share_ptr + 3 * size + key_at, -masked_sum(du * decayed, live, 1), is_key)
        tl.store(d_write_ptr + value_at, du, is_value)
        tl.store(share_ptr + key_at, masked_sum(do * (decayed + key * u), live, 1), is_key)
        tl.store(share_ptr + size + key_at, masked_sum(d_state * u, live, 1), is_key)
        tl.store(share_ptr + 2 * size + key_at, masked_sum(d_decayed * before, live, 1), is_key)
        d_state = d_decayed * decay
    tl.store(d_initial_ptr + sequence * K * V + cell, d_state, live)


def token_scan(
    query: Tensor,
    key: Tensor,
    decay: Tensor,
    erase: Tensor | None,
    write: Tensor,
    initial: Tensor,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The unscaled outputs and the final state, in float64.

    `write` is `[B, T, H, V]`, `initial` is `[B, H, K, V]`, and the others are `[B, T, H, K]`. With
    `cu_seqlens`, B is 1 and `initial` has a row for each sequence.
    """
    tensors = (query, key, decay, erase, write, initial)
    (B, T, H, K), V = key.shape, write.shape[-1]
    if not (1 <= K <= MAX_CHANNELS and 1 <= V <= MAX_CHANNELS):
        raise ValueError(f"K and V must be from 1 to {MAX_CHANNELS}, not {K} and {V}")
    N = B if cu_seqlens is None else count_sequences(cu_seqlens, B, T)
    given = [x for x in tensors if x is not None]
    shapes = [tuple(x.shape) for x in given]
    if shapes != [(B, T, H, K)] * (len(given) - 2) + [(B, T, H, V), (N, H, K, V)]:
        raise ValueError(f"the inputs' shapes do not agree: {shapes}")
    if any(x.device != write.device for x in given):
        raise ValueError("the inputs must be on one device")
    bounds = None if cu_seqlens is None else safe_bounds(cu_seqlens.to(write.device), T)[0]
    wide = (None if x is None else x.double().contiguous() for x in tensors)
    return _TokenScan.apply(*wide, bounds)


def _launch(
    kernel: Any, key: Tensor, states: Tensor, bounds: Tensor | None, *arguments: object
) -> None:
    (N, H, K, V), T = states.shape, key.shape[1]
    if N * H == 0:
        return
    rows = max(32, triton.next_power_of_2(K))
    with torch.cuda.device_of(key):
        # Unfused, each product rounds and overflows as PyTorch's does.
        kernel[N * H, triton.cdiv(V, COLUMNS)](
            *arguments, bounds, T, H, K, V, ROWS=rows, COLUMNS=COLUMNS, enable_fp_fusion=False
        )


class _TokenScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, decay, erase, write, initial, bounds = tensors
        V, keep = write.shape[-1], any(ctx.needs_input_grad)
        o, u = write.new_empty(write.shape), write.new_empty(write.shape)
        final = initial.new_empty(initial.shape)
        history = key.new_empty((*key.shape, V) if keep else (1,))
        arguments = (*tensors[:-1], o, u, final, history, int(keep))
        _launch(token_scan_forward, key, initial, bounds, *arguments)
        ctx.save_for_backward(query, key, decay, erase, u, history, bounds)
        ctx.set_materialize_grads(False)
        if not any(ctx.needs_input_grad[1:]):
            ctx.mark_non_differentiable(final)
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, decay, erase, u, history, bounds = ctx.saved_tensors
        (B, _, H, K), V = key.shape, u.shape[-1]
        N = B if bounds is None else len(bounds) - 1
        o_unused = do is None
        if do is None:
            # The query reaches only o. A zero gradient alone would let its NaN into the others.
            do, query = torch.zeros_like(u), torch.zeros_like(query)
        if d_final is None:
            d_final = u.new_zeros(N, H, K, V)
        shares = u.new_empty(triton.cdiv(V, COLUMNS), 4, *key.shape)
        d_write, d_initial = u.new_empty(u.shape), u.new_empty(N, H, K, V)
        inputs = (query, key, decay, erase, u, history, do.contiguous(), d_final.contiguous())
        _launch(token_scan_backward, key, d_initial, bounds, *inputs, shares, d_write, d_initial)
        d_query, d_key, d_decay = shares[:, :3].sum(0)
        d_erase = None if erase is None else shares[:, 3].sum(0)
        return None if o_unused else d_query, d_key, d_decay, d_erase, d_write, d_initial, None
