"""Calls the kernel again, to learn whether its answer depends on anything but its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch

from fuzzkern.runtime.kernel import Conditions, Run, Runner
from fuzzkern.runtime.memory import POISONS, bits, overlap, read_all

Cause = Literal["chance", "reverse", "fresh_poison", "guard_poison"]
_CHEAP = 1e5
_FEW_RESULTS, _SMALL = 4, 2**20
_MANY = 8
"""Calls that it takes to see a difference in a result of a few random elements."""


@dataclass(frozen=True)
class Repeats:
    other: Run
    """The first repeat that differed, or else the last."""
    differing: tuple[str, ...] = ()
    cause: Cause | None = None
    reused: str | None = None
    """An output that shares memory with that of the first call."""


def repeat(runner: Runner, first: Run, thorough: bool) -> Repeats:
    """Changes every condition at once, and takes them apart only if the answer changes.

    A `thorough` one tries several times, so that a flaky kernel is known for what it is.
    """
    times = 3 if thorough and first.cost < _CHEAP else 1
    usual = first.conditions
    opposite = Conditions(
        _other_poison(usual.guard_poison), _other_poison(usual.fresh_poison), not usual.reverse
    )
    for _ in range(times):
        other = runner.run(opposite)
        if other.error is not None:
            return Repeats(other)
        if changed := differing(first, other):
            return Repeats(
                other, changed, _cause(runner, first, opposite, times), _reused(first, other)
            )
    return Repeats(other, reused=_reused(first, other))


def repeat_often(runner: Runner, first: Run) -> Repeats | None:
    """Repeats the call unchanged until its answer differs. None if it never does."""
    runs = []  # They are kept, so that each has other addresses.
    for _ in range(_MANY if first.cost < _CHEAP else 1):
        runs.append(other := runner.run(first.conditions))
        if other.error is None and (changed := differing(first, other)):
            return Repeats(other, changed, "chance")
    return None


def differing(first: Run, second: Run) -> tuple[str, ...]:
    def same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
        if a is None or b is None or a.dtype != b.dtype or a.shape != b.shape:
            return a is b
        return torch.equal(bits(a), bits(b)) or not unequal(a, b).any()

    pairs = {place: (got, second.results.get(place)) for place, got in first.results.items()}
    equal = known_equal(pairs)
    return tuple(place for place, pair in pairs.items() if place not in equal and not same(*pair))


def known_equal(pairs: Mapping[str, tuple[torch.Tensor | None, torch.Tensor | None]]) -> set[str]:
    """Some of the places whose two tensors have the same bits: the small ones, if there are many,
    as with a deep model's running statistics. It waits for the device once."""
    flags = {
        place: (bits(a) == bits(b)).all()
        for place, (a, b) in (pairs.items() if len(pairs) > _FEW_RESULTS else ())
        if a is not None and b is not None and a.numel() <= _SMALL and a.is_floating_point()
        if (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
    }
    return set(itertools.compress(flags, read_all([*flags.values()])))


def unequal(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns where the bits differ. All NaNs are equal: a payload is no part of the answer."""
    return (bits(first) != bits(second)) & ~((first != first) & (second != second))


def _cause(runner: Runner, first: Run, opposite: Conditions, times: int) -> Cause:
    def changes(conditions: Conditions) -> bool:
        return bool(differing(first, runner.run(conditions)))

    usual = first.conditions
    if any(changes(usual) for _ in range(times)):
        return "chance"
    causes: tuple[Cause, ...] = ("guard_poison", "fresh_poison", "reverse")
    for cause in causes:
        varied = replace(usual, **{cause: getattr(opposite, cause)})
        if all(changes(varied) for _ in range(times)):
            return "chance" if any(changes(usual) for _ in range(times - 1)) else cause
    return "chance"


def _reused(first: Run, second: Run) -> str | None:
    for place, output in second.outputs.items():
        tensors = isinstance(output, torch.Tensor) and place in first.results
        # Runs on a GPU share the memory of an input with far strides, and so do its views.
        if first.aliases.get(place) in [name for name, x in first.inputs.items() if x.is_far]:
            continue
        if tensors and place in second.results and overlap(output, first.outputs[place]):
            return place
    return None


def _other_poison(poison: int) -> int:
    return POISONS[1 - POISONS.index(poison)]
