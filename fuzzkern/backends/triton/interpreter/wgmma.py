"""A float8 `tl.dot` as Hopper's `wgmma` instruction sums it: in 14 bits, truncating.

One instruction adds 32 products to the accumulator. It aligns all 33 numbers to the largest
exponent among them, drops what lies more than 13 bits below it, and cuts their sum to 14 bits.
"""

from __future__ import annotations

import numpy as np
import triton

from fuzzkern.backends.triton.interpreter.formats import Handle, smallest_normal
from fuzzkern.backends.triton.interpreter.running import LANES_PER_STEP, running

UNLIMITED = 2**30
"""Triton's default `max_num_imprecise_acc` on sm_90."""
_PRODUCTS = 32
_LEAST_COLUMNS = 16 if triton.__version__.startswith("3.6.") else 8
_FRACTION_BITS = 13
_EXPONENT = np.uint32(0x7F800000)
_KEPT = np.uint32(0xFFFFFFFF << 23 - _FRACTION_BITS & 0xFFFFFFFF)
_LEAST_BINADE = 2.0**-100
"""Far below any product, and with a reciprocal that float32 holds."""


def applies(a: Handle, b: Handle, acc: Handle, imprecise: int, warps: int) -> bool:
    """Triton's conditions for `wgmma`. Any other float8 dot is summed in float32."""
    if not (a.dtype.is_fp8() and acc.dtype.is_fp32() and a.data.ndim == 2):
        return False
    (rows, depth), columns = a.data.shape, b.data.shape[1]
    fits = rows % 64 == 0 and columns >= _LEAST_COLUMNS and depth >= _PRODUCTS
    return fits and warps % 4 == 0 and imprecise >= _PRODUCTS


def dot(a: Handle, b: Handle, acc: np.ndarray, imprecise: int) -> np.ndarray:
    """`acc + a @ b`. After each `imprecise` products the sum moves to a float32 accumulator."""
    depth, exact = a.data.shape[1], a.data @ b.data + acc
    x, y, total = (np.where(np.isfinite(data), data, 0) for data in (a.data, b.data, acc))
    x_binades = _binades(x, smallest_normal(a.dtype))
    y_binades = _binades(y, smallest_normal(b.dtype))
    promotes = imprecise <= depth
    partial = np.zeros_like(total) if promotes else total
    pending = 0
    for start in range(0, depth, _PRODUCTS):
        k = slice(start, start + _PRODUCTS)
        partial = _instruction(x[:, k], y[k], x_binades[:, k], y_binades[k], partial)
        pending += _PRODUCTS
        if promotes and (pending >= imprecise or k.stop == depth):
            total, partial, pending = total + partial, np.zeros_like(total), 0
    return np.where(np.isfinite(exact), total if promotes else partial, exact)


def _instruction(
    x: np.ndarray, y: np.ndarray, x_binades: np.ndarray, y_binades: np.ndarray, acc: np.ndarray
) -> np.ndarray:
    # Most of a masked tile is zeros at its end, which add nothing.
    rows, columns = _used(x), _used(y.T)
    result, live = acc.copy(), acc[rows, columns]
    top = (x_binades.T[:, rows, None] * y_binades[:, None, columns]).max(0)
    scale = 2.0**_FRACTION_BITS / np.maximum(top, _binades(live, 0.0)).clip(min=_LEAST_BINADE)
    terms = x.T[:, rows, None] * y[:, None, columns]
    terms *= scale
    result[rows, columns] = (np.trunc(terms, out=terms).sum(0) + np.trunc(live * scale)) / scale
    running.trace.steps += 2 + terms.size // (2 * LANES_PER_STEP)
    return (result.view(np.uint32) & _KEPT).view(np.float32)


def _used(rows: np.ndarray) -> slice:
    return slice(np.flatnonzero(rows.any(1)).max(initial=-1) + 1)


def _binades(values: np.ndarray, least: float) -> np.ndarray:
    """Two to each value's exponent, which for a subnormal is `least`; zero for zero."""
    binades = (values.view(np.uint32) & _EXPONENT).view(np.float32)
    return np.where(values == 0, np.float32(0), binades.clip(min=least))
