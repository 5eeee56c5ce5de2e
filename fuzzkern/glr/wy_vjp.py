"""Backward stage 2: the VJP of the WY form and its triangular inverse.

With `z = w * v - e_in S`, the forward computed `u = inverse z`. The textbook VJP of an inverse,
`-inverse^T (du z^T) inverse^T`, then shortens to a product of things already at hand:

    dz      = inverse^T du
    d_erase = -dz u^T
    d_read  = scale * do u^T
    dv, dw  = dz * w, dz * v

`d_read` is made here because it shares `u^T`. Both squares are stored with the lower triangle
mirrored into the upper, which halves the dots of the next stage.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuzzkern.glr.plan import Plan
from fuzzkern.glr.tiles import locate_chunk, product, token_rows


class WyGradients(NamedTuple):
    dv: Tensor
    dw: Tensor | None
    dz: Tensor | None
    d_read: Tensor
    d_erase: Tensor | None


@triton.jit(do_not_specialize=["packed", "T", "H"])
def wy_vjp_kernel(
    inverse_ptr: tl.tensor,
    u_ptr: tl.tensor,
    v_ptr: tl.tensor,
    w_ptr: tl.tensor,
    du_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    d_read_ptr: tl.tensor,
    d_erase_ptr: tl.tensor,
    scale: tl.tensor,
    bounds_ptr: tl.tensor,
    packed: tl.tensor,
    T: tl.tensor,
    H: tl.tensor,
    V: tl.tensor,
    value_width: tl.tensor,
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
    square = rows * CHUNK + j

    if inverse_ptr is not None:
        inverse_t = tl.trans(tl.load(inverse_ptr + square))
    d_read = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    d_erase = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for start in range(0, value_width, BLOCK):
        values = start + tl.arange(0, BLOCK)[None, :]
        tile = rows * value_width + values
        at = tokens * V + values
        inside = live & (values < V)

        dz = tl.load(du_ptr + tile)
        if inverse_ptr is not None:
            dz = product(inverse_t, dz, PRECISION)
            tl.store(dz_ptr + tile, dz)
        if w_ptr is not None:
            tl.store(dv_ptr + at, dz * tl.load(w_ptr + at, inside, 0.0).to(tl.float32), inside)
            tl.store(dw_ptr + at, dz * tl.load(v_ptr + at, inside, 0.0).to(tl.float32), inside)
        else:
            tl.store(dv_ptr + at, dz, inside)

        u_t = tl.trans(tl.load(u_ptr + tile))
        do = tl.load(do_ptr + at, inside, 0.0).to(tl.float32) * scale
        d_read += product(do, u_t, PRECISION)
        if inverse_ptr is not None:
            d_erase -= product(dz, u_t, PRECISION)

    tl.store(d_read_ptr + square, tl.where(j <= i, d_read, tl.trans(d_read)))
    if inverse_ptr is not None:
        tl.store(d_erase_ptr + square, tl.where(j <= i, d_erase, tl.trans(d_erase)))


def wy_vjp(
    plan: Plan,
    inverse: Tensor | None,
    u: Tensor,
    v: Tensor,
    w: Tensor | None,
    du: Tensor,
    do: Tensor,
    scale: float,
) -> WyGradients:
    gradients = WyGradients(
        dv=torch.empty_like(v),
        dw=None if w is None else torch.empty_like(w),
        dz=None if inverse is None else plan.workspace(plan.chunk, plan.value_width),
        d_read=plan.workspace(plan.chunk, plan.chunk),
        d_erase=None if inverse is None else plan.workspace(plan.chunk, plan.chunk),
    )
    tensors = (inverse, u, v, w, du, do, *gradients)
    sizes = (*plan.tokens, plan.value_pitch, plan.value_width)
    wy_vjp_kernel[(plan.chunks,)](*tensors, scale, *sizes, **plan.constants)
    return gradients
