"""Finds the dead elements of in-place inputs that are still dead after the call.

One that the reference overwrites, such as a cache's next slot, is judged. One whose final value
depends on what it held is not. A second run of the reference, with garbage, tells them apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

import torch

from fuzzkern.harness.target import Target
from fuzzkern.inputs.base import Operand
from fuzzkern.inputs.dead import where
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.reference.dispatch import is_machine_error

_NOT_ZERO = 416.0
"""Stands in for garbage that is zeros. Every floating dtype holds it."""


class _Results(Protocol):
    """The part of `Expected` that is needed here."""

    @property
    def results(self) -> Mapping[str, torch.Tensor]: ...

    @property
    def returned_inputs(self) -> Mapping[str, list[str]]: ...


def note_live_results(target: Target, call: Call, run: Callable[[Call], _Results]) -> None:
    """Fills `call.live_results`, unless that has been done. `run` runs the reference."""
    overwritten = {
        name: x for name, x in call.operands() if x.dead is not None and target.may_overwrite(name)
    }
    if call.live_results or not any(x.logical for x in overwritten.values()):
        return

    def run_with(fill: Callable[[Operand], torch.Tensor]) -> _Results:
        def operand(name: str, given: Operand) -> Operand:
            plain = replace(given.logical or given, dead=None)
            return replace(plain, values=fill(given)) if name in overwritten else plain

        return run(replace(call, arguments=call.bind(operand), grad=()))

    clean = run_with(lambda given: (given.logical or given).values)
    try:
        dirty = run_with(_with_garbage).results
    except ReferenceRaised as error:  # It refuses garbage, so no dead element can be judged.
        if error.__cause__ and is_machine_error(error.__cause__):
            raise
        dirty = {}
    for name, operand in overwritten.items():
        assert operand.dead is not None
        for place in (places.updated(name), *clean.returned_inputs.get(name, ())):
            if (first := clean.results.get(place)) is not None:
                second = dirty.get(place)
                depends = True if second is None else bits(first) != bits(second)
                call.live_results[place] = ~(operand.dead & depends)


def _with_garbage(operand: Operand) -> torch.Tensor:
    """The kernel's own values, with something other than zero in the dead elements."""
    values, dead = operand.values, operand.dead
    assert dead is not None
    if not values.numel():
        return values
    # The largest integer is sure to be valid, even as an index.
    other = torch.tensor(_NOT_ZERO) if values.is_floating_point() else values.max()
    return where(dead & (bits(values) == 0), other.to(values.dtype).to(values.device), values)
