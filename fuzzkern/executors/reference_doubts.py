"""Finds the calls on which a kernel may rightly differ from its reference: that is random, or it
breaks one of the harness's own properties."""

from __future__ import annotations

import math
import random
import weakref
from typing import Any

import numpy as np
import torch

from fuzzkern.harness.target import Target
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.gates import GATES
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle import gates, properties
from fuzzkern.oracle.compare import Comparison
from fuzzkern.oracle.elements import UNDERFLOW_FLOOR
from fuzzkern.runtime.modes import DrawWatch
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.runtime.repeats import known_equal

IS_RANDOM = (
    "the reference draws random numbers that the kernel does not share, so values cannot be"
    " compared; declare reference=None, and say with ensures= what the result must satisfy"
)
_REORDERING = 2.0**-20
"""Of a result's largest element: far more than float64 atomics on a GPU can change it by."""
_RANDOM_REFERENCES: weakref.WeakSet[Target] = weakref.WeakSet()
"""The targets whose reference has been seen to be random, on some cases at least."""


def doubt(
    seen: gates.Observation, comparison: Comparison, violations: list[Violation], quick: bool
) -> tuple[str, list[Violation]] | None:
    """Why values cannot be compared on this call, and the violations that stand even so.

    With `quick`, the reference is not run again.
    """
    if not quick and _needs_a_steady_reference(seen, comparison, violations) and _is_random(seen):
        _RANDOM_REFERENCES.add(seen.target)
        return IS_RANDOM, [v for v in violations if not _may_be_chance(v)]
    if comparison.mismatches and not any(v.gate == "PRP-01" for v in violations):
        if broken := properties.broken_by_reference(seen):
            why = f"the reference's own result breaks {broken}, so values are not compared there"
            return why, [v for v in violations if not _is_a_mismatch(v)]
    return None


def _needs_a_steady_reference(
    seen: gates.Observation, comparison: Comparison, violations: list[Violation]
) -> bool:
    """A random reference would blame a sound kernel, or give any kernel a huge budget."""
    if seen.run.device_lost or not seen.target.has_reference:
        return False
    sampled = seen.repeats is not None or seen.target in _RANDOM_REFERENCES
    doubted = comparison.witnesses > 0 or bool(comparison.unsettled)
    return any(map(_may_be_chance, violations)) or (sampled and doubted)


def _may_be_chance(violation: Violation) -> bool:
    return _is_a_mismatch(violation) or violation.kind in ("repeat", "order", "stale")


def _is_a_mismatch(violation: Violation) -> bool:
    return violation.kind == "value" or GATES[violation.gate].about_special_values


def _is_random(seen: gates.Observation) -> bool:
    """Whether the reference's results depend on random numbers that the kernel does not share.

    Two runs of a small case often agree by chance, so torch's draws are replaced by extremes. That
    also clears a reference whose draws do not matter, as when it builds a layer and loads weights.
    """
    device, before = seen.call.device, _other_generators()
    if _changes(seen, watch := DrawWatch(device)) or _other_generators() != before:
        return True
    # A first attempt at the reference may have been given up after its first draws.
    shared = seen.run.draws
    if not watch.draws or (shared and watch.draws[-len(shared) :] == shared):
        return False
    if not all(draw.dtype.is_floating_point for draw in watch.draws):
        return True  # A made-up index might fault the device.
    return any(_changes(seen, _FixedDraws(device, value)) for value in (0, 1))


class _FixedDraws(DrawWatch):
    """Makes every random operator give one value."""

    def __init__(self, device: str, value: int) -> None:
        super().__init__(device)
        self._value = value

    def _observe(self, func: Any, args: Any, result: Any) -> Any:
        count = len(self.draws)
        result = super()._observe(func, args, result)
        if len(self.draws) > count:
            (result[0] if isinstance(result, tuple) else result).fill_(self._value)
        return result


def _changes(seen: gates.Observation, mode: DrawWatch) -> bool:
    """Whether another run of the reference, under this mode, gives other results."""
    try:
        with mode:
            again = run_reference(seen.target, seen.call, math.inf, seen.expected.fused).results
    except ReferenceRaised:
        return True
    pairs = {place: (want, again.get(place)) for place, want in seen.expected.results.items()}
    equal = known_equal(pairs)
    return any(_differ(*pair) for place, pair in pairs.items() if place not in equal)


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
