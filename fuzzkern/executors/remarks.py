"""Observations about a reference that are no finding, but that limit what a pass means."""

from __future__ import annotations

import math
import random
from typing import Any

import numpy as np
import torch

from fuzzkern.harness.target import Target
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.oracle.elements import UNDERFLOW_FLOOR
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.modes import DrawWatch
from fuzzkern.runtime.randomness import Draw
from fuzzkern.runtime.reference.expected import Expected, run_reference

_PASSES = "from finite inputs, so a kernel that does too passes unless ensures= forbids it"
MINTS_NAN, MINTS_INF = f"the reference makes NaN {_PASSES}", f"the reference makes Inf {_PASSES}"
IS_RANDOM = (
    "the reference draws random numbers that the kernel does not share, so values cannot be"
    " compared; declare reference=None, and say with ensures= what the result must satisfy"
)
_REORDERING = 2.0**-20
"""Of a result's largest element: far more than float64 atomics on a GPU can change it by."""


def minted(call: Call, expected: Expected) -> str:
    """`MINTS_NAN` or `MINTS_INF` if that is so on this call, and otherwise nothing."""
    outputs = [want for place, want in expected.results.items() if not places.is_gradient(place)]
    if all(want.isfinite().all() for want in outputs):
        return ""
    scalars = (value for value in call.arguments.values() if isinstance(value, float))
    tensors = (operand.values.double() for _, operand in call.operands())
    if not (all(map(math.isfinite, scalars)) and all(t.isfinite().all() for t in tensors)):
        return ""
    return MINTS_NAN if any(want.isnan().any() for want in outputs) else MINTS_INF


def is_random(target: Target, call: Call, expected: Expected, kernels: list[Draw]) -> bool:
    """Whether the reference's results depend on random numbers that the kernel does not share.

    `kernels` is what the kernel drew from torch's generators, which are seeded alike for both. On
    a small case two runs may agree by chance, so it is enough that the reference draws others.
    """
    before = _other_generators()
    try:
        with DrawWatch(call.device) as watch:
            again = run_reference(target, call, math.inf, expected.fused).results
    except ReferenceRaised:
        return True
    # A first attempt at the reference may have been given up after its first draws.
    is_shared = bool(kernels) and watch.draws[-len(kernels) :] == kernels
    if (watch.draws and not is_shared) or _other_generators() != before:
        return True
    return any(_differ(want, again.get(place)) for place, want in expected.results.items())


def _other_generators() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _differ(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return True
    if not first.numel() or torch.equal(first, second):
        return False
    first, second = first.double().nan_to_num(0, 0, 0), second.double().nan_to_num(0, 0, 0)
    return bool((first - second).abs().max() > _REORDERING * first.abs().max() + UNDERFLOW_FLOOR)
