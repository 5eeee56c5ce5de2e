"""Puts a tensor's layout and values into words, for what a finding depends on."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fuzzkern.model.case import Layout, Mark, Values
from fuzzkern.model.dtypes import FLOATS, is_float8, storable


def layout_words(layout: Layout) -> Iterator[str]:
    for present, text in (
        (layout.order, "transposed"),
        (layout.pad, "sliced from a wider tensor"),
        (layout.step, "taken with a step"),
        (layout.broadcast, "broadcast (stride 0)"),
        (layout.far is not None, "strided past element 2^31"),
        (layout.offset, f"at storage offset {layout.offset}"),
    ):
        if present:
            yield text


def values_words(values: Values, reach: float, dtype: str) -> Iterator[str]:
    """Values beyond `reach` are folded back into the range."""
    if values.pattern != "normal":
        yield f"in the {values.pattern!r} pattern"
    if values.tied:
        yield "repeating along an axis"
    if values.bits:
        yield "with many equal values"
    if values.scale != 1:
        yield f"of size {values.scale:.3g}" if abs(values.scale) <= reach else "all over its range"
    if values.shift:
        folded = abs(values.shift) > reach
        yield "shifted within its range" if folded else f"with a mean of {values.shift:.3g}"
    yield from (_mark_words(mark, dtype) for mark in values.marks)


def _mark_words(mark: Mark, dtype: str) -> str:
    value = storable(float(mark.value), dtype)
    if is_float8(dtype) and math.isfinite(value):  # Most marks are past what it holds.
        value = math.copysign(min(abs(value), FLOATS[dtype].largest), value)
    if not mark.box:
        return f"all {value:.6g}"
    run = any(span is None or span[1] != 1 for span in mark.box)
    return f"holding {'a run of ' if run else ''}{value:.6g}"
