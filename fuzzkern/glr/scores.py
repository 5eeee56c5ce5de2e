"""Forward stage 1: apply the decays inside each chunk.

With `e = b * k`, and `decay(j, i)` the product of `exp(g)` over the tokens after j up to i:

    read[i, j]  = sum(q[i] * decay(j, i) * k[j])    for j <= i
    erase[i, j] = sum(e[i] * decay(j, i) * k[j])    for j < i
    q_in, e_in  = q and e, decayed from the chunk's start
    k_out       = k, decayed to the chunk's end
    carry       = the decay across the whole chunk

Without b there is no `erase` and no `e_in`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import Plan
from fuzzkern.glr.tiles import (
    are_split,
    decay_over,
    half_span,
    load_log_decay,
    locate_chunk,
    ones_at,
    product,
    token_rows,
)


class Scores(NamedTuple):
    read: Tensor
    erase: Tensor | None
    q_in: Tensor
    e_in: Tensor | None
    k_out: Tensor
    carry: Tensor


@triton.jit(do_not_specialize=["packed", "T", "H"])
def scores_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    g_ptr: tl.tensor,
    b_ptr: tl.tensor,
    read_ptr: tl.tensor,
    erase_ptr: tl.tensor,
    q_in_ptr: tl.tensor,
    e_in_ptr: tl.tensor,
    k_out_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    packed: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    key_width: tl.tensor,
    LEVELS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    first, end = locate_chunk(index // H, bounds_ptr, packed, T, CHUNK)
    if first >= end:
        return
    tokens, live = token_rows(first, end, index % H, H, CHUNK)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    rows = index * CHUNK + i
    before, after = ones_at(j <= i), ones_at(j > i)

    read = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    erase = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for start in range(0, K, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at = tokens * K + keys[None, :]
        inside = live & (keys[None, :] < K)
        q = tl.load(q_ptr + at, inside, 0.0).to(tl.float32)
        k = tl.load(k_ptr + at, inside, 0.0).to(tl.float32)
        g = load_log_decay(g_ptr + at, inside)

        since_start, until_end = decay_over(before, g), decay_over(after, g)
        tile = rows * key_width + keys[None, :]
        tl.store(q_in_ptr + tile, q * since_start)
        tl.store(k_out_ptr + tile, k * until_end)
        tl.store(carry_ptr + index * key_width + keys, tl.exp(tl.sum(g.to(tl.float32), 0)))
        if b_ptr is not None:
            e = tl.load(b_ptr + at, inside, 0.0).to(tl.float32) * k
            tl.store(e_in_ptr + tile, e * since_start)

        read += tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(LEVELS):
            factor = decay_over(half_span(i, j, level), g)
            pairs = are_split(i, j, level)
            written = tl.trans(k * factor)
            read += tl.where(pairs, product(q * factor, written, PRECISION), 0.0)
            if b_ptr is not None:
                erased = product(e * factor, written, PRECISION)
                erase += tl.where(pairs, erased, 0.0)

    square = rows * CHUNK + j
    tl.store(read_ptr + square, tl.where(j <= i, read, 0.0))
    if b_ptr is not None:
        tl.store(erase_ptr + square, tl.where(j < i, erase, 0.0))


def chunk_scores(plan: Plan, q: Tensor, k: Tensor, g: Tensor, b: Tensor | None) -> Scores:
    scores = Scores(
        read=plan.workspace(plan.chunk, plan.chunk),
        erase=None if b is None else plan.workspace(plan.chunk, plan.chunk),
        q_in=plan.workspace(plan.chunk, plan.key_width),
        e_in=None if b is None else plan.workspace(plan.chunk, plan.key_width),
        k_out=plan.workspace(plan.chunk, plan.key_width),
        carry=plan.workspace(plan.key_width),
    )
    tensors = (q, k, g, b, *scores)
    sizes = (*plan.tokens, plan.key_pitch, plan.key_width)
    scores_kernel[(plan.chunks,)](*tensors, *sizes, LEVELS=plan.levels, **plan.constants)
    return scores
