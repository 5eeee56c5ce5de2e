"""Forward stage 2: the WY form of each chunk.

A chunk that starts from state S writes the values u with `(I + erase) u = w * v - e_in S`. Solving
for the two terms apart, before S is known, leaves the scan only `u = wy_v - wy_e S`:

    inverse = (I + erase)^-1
    wy_e    = inverse e_in
    wy_v    = inverse (w * v)

Without b the inverse is the identity, and there is only `wy_v = w * v`.
"""

import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import Plan
from fuzzkern.glr.tiles import are_split, locate_chunk, product, token_rows


@triton.jit(do_not_specialize=["packed", "T", "H"])
def wy_kernel(
    erase_ptr: tl.tensor,
    e_in_ptr: tl.tensor,
    v_ptr: tl.tensor,
    w_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    wy_e_ptr: tl.tensor,
    wy_v_ptr: tl.tensor,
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
    first, end = locate_chunk(index // H, bounds_ptr, packed, T, CHUNK)
    if first >= end:
        return
    tokens, live = token_rows(first, end, index % H, H, CHUNK)
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    channels = tl.arange(0, BLOCK)[None, :]
    rows = index * CHUNK + i
    square = rows * CHUNK + j

    if erase_ptr is not None:
        # Invert diagonal blocks of 2, then 4, and so on: the inverse of [[A, 0], [C, D]] has
        # -D^-1 C A^-1 in its corner. Every intermediate is part of the answer, whereas the powers
        # in a Neumann series grow huge and cancel when keys repeat.
        erase = tl.load(erase_ptr + square)
        apart = i ^ j
        inverse = tl.where(apart == 1, -erase, (apart == 0).to(tl.float32))
        for level in range(1, LEVELS):
            corners = tl.where(are_split(i, j, level), erase, 0.0)
            corners = product(inverse, corners, PRECISION)
            inverse -= product(corners, inverse, PRECISION)
        tl.store(inverse_ptr + square, inverse)

        for start in range(0, K, BLOCK):
            tile = rows * key_width + start + channels
            e_in = tl.load(e_in_ptr + tile)
            tl.store(wy_e_ptr + tile, product(inverse, e_in, PRECISION))

    for start in range(0, value_width, BLOCK):
        values = start + channels
        at = tokens * V + values
        inside = live & (values < V)
        wy_v = tl.load(v_ptr + at, inside, 0.0).to(tl.float32)
        if w_ptr is not None:
            wy_v *= tl.load(w_ptr + at, inside, 0.0).to(tl.float32)
        if erase_ptr is not None:
            wy_v = product(inverse, wy_v, PRECISION)
        tl.store(wy_v_ptr + rows * value_width + values, wy_v)


def wy_form(
    plan: Plan, erase: Tensor | None, e_in: Tensor | None, v: Tensor, w: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Returns `inverse`, `wy_e` and `wy_v`."""
    inverse = None if erase is None else plan.workspace(plan.chunk, plan.chunk)
    wy_e = None if erase is None else plan.workspace(plan.chunk, plan.key_width)
    wy_v = plan.workspace(plan.chunk, plan.value_width)
    tensors = (erase, e_in, v, w, inverse, wy_e, wy_v)
    wy_kernel[(plan.chunks,)](*tensors, *plan.sizes, LEVELS=plan.levels, **plan.constants)
    return inverse, wy_e, wy_v
