"""Looks below the underflow floor, for subnormal inputs that a kernel treats as zero."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fuzzkern.harness.target import Target
from fuzzkern.model import places
from fuzzkern.oracle.elements import Mismatch, Pair
from fuzzkern.oracle.noise import MARGIN, STYLES
from fuzzkern.oracle.variants import expected_for
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime.call import Call

_ORDINARY = 2.0**10
"""Beside larger factors than this, a correct kernel's own order of products may underflow."""
_TOP_OF_RANGE = 2.0**-4
"""Only large subnormals count, as they survive any reasonable scaling."""


def has_subnormals(call: Call) -> bool:
    floats = (own.values for _, own in call.operands() if own.values.is_floating_point())
    return any(((values.double() != 0) & _is_tiny(values)).any() for values in floats)


def mismatch(
    target: Target, call: Call, suspects: Sequence[Pair], witnesses: Witnesses
) -> Mismatch | None:
    for pair in suspects:
        if pair.limits is None or places.is_gradient(pair.place):
            continue
        tiny = pair.limits.smallest_normal
        lost = (pair.got == 0) & (pair.want.abs() >= tiny * _TOP_OF_RANGE) & pair.want.isfinite()
        kept = (pair.want == 0) & (pair.got.abs() >= tiny * _TOP_OF_RANGE) & (pair.got.abs() < tiny)
        if not (lost | kept).any() or not has_subnormals(call) or not _is_ordinary(call):
            continue
        # It is the subnormal inputs that were lost if, without them, the reference gives zero too.
        flushed = expected_for(target, replace(call.mapped(_flushed), grad=()), math.inf)
        want = flushed.results.get(pair.place) if flushed else None
        if want is None or want.shape != lost.shape:  # Zero is outside the reference's domain.
            continue
        lost &= want == 0
        while witnesses.count < len(STYLES) and (lost | kept).any():
            witnesses.add(gradients=False)
        spread = witnesses.spreads[pair.place]
        budget = pair.rounding + MARGIN * spread.unflushed
        # Ordinary float8 values include subnormals, so a kernel that is simply wrong loses some.
        others = (pair.error > pair.tolerance + MARGIN * spread.deviation) & ~(lost | kept)
        if not (spread.overflowed or (call.has_float8 and others.any())):
            if found := pair.mismatch("flushed", (lost | kept) & (pair.gap > budget), budget):
                return found
    return None


def _flushed(name: str, values: torch.Tensor) -> torch.Tensor:
    return values.double().masked_fill(_is_tiny(values), 0).to(values.dtype)


def _is_tiny(values: torch.Tensor) -> torch.Tensor:
    return values.double().abs() < torch.finfo(values.dtype).smallest_normal


def _is_ordinary(call: Call) -> bool:
    for _, own in call.operands():
        if own.values.is_floating_point():
            size = own.values.double().abs()
            if (size > _ORDINARY).any():
                return False
    return True
