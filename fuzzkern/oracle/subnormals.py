"""Looks below the underflow floor, for subnormal inputs that a kernel treats as zero."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fuzzkern.model import places
from fuzzkern.oracle.elements import Mismatch, Pair
from fuzzkern.oracle.noise import MARGIN, STYLES
from fuzzkern.oracle.variants import expected_for
from fuzzkern.oracle.witness import Witnesses
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.memory import read_all

_LARGE = 2.0**10
"""Beside larger factors than this, a correct kernel's own order of products may underflow."""
_TOP_OF_RANGE = 2.0**-4
"""Only large subnormals count, as they survive any reasonable scaling."""


def mismatch(suspects: Sequence[Pair], witnesses: Witnesses) -> Mismatch | None:
    """The first output that flushes subnormals where the reference keeps them, or the reverse."""
    target, call = witnesses.target, witnesses.call
    outputs = [p for p in suspects if p.limits is not None and not places.is_gradient(p.place)]
    differ = read_all([torch.logical_or(*_lost_and_kept(pair)).any() for pair in outputs])
    if not any(differ) or not _has_subnormals_and_nothing_large(call):
        return None
    for pair in itertools.compress(outputs, differ):
        lost, kept = _lost_and_kept(pair)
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


def _lost_and_kept(pair: Pair) -> tuple[torch.Tensor, torch.Tensor]:
    """Where only the kernel has zero, and where it has a subnormal for the reference's zero."""
    assert pair.limits is not None
    tiny = pair.limits.smallest_normal
    lost = (pair.got == 0) & (pair.want.abs() >= tiny * _TOP_OF_RANGE) & pair.want.isfinite()
    kept = (pair.want == 0) & (pair.got.abs() >= tiny * _TOP_OF_RANGE) & (pair.got.abs() < tiny)
    return lost, kept


def _flushed(name: str, values: torch.Tensor) -> torch.Tensor:
    return values.double().masked_fill(_is_tiny(values), 0).to(values.dtype)


def _is_tiny(values: torch.Tensor) -> torch.Tensor:
    return values.double().abs() < torch.finfo(values.dtype).smallest_normal


def _has_subnormals_and_nothing_large(call: Call) -> bool:
    floats = [x.values for _, x in call.operands() if x.values.is_floating_point()]
    subnormal = any(read_all([((x.double() != 0) & _is_tiny(x)).any() for x in floats]))
    return subnormal and not any(read_all([(x.double().abs() > _LARGE).any() for x in floats]))
