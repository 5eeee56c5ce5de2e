"""PRP-01: evaluates a harness's `ensures` on the results of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fuzzkern.errors import HarnessError
from fuzzkern.harness.loading import describe, user_frame
from fuzzkern.harness.properties import OUT, UPSTREAM, Property
from fuzzkern.inputs.base import input_name
from fuzzkern.model import places
from fuzzkern.model.trace import Unrunnable
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle import call_checks
from fuzzkern.oracle.call_checks import Observation, Violations
from fuzzkern.runtime.call import Operand
from fuzzkern.runtime.outputs import is_scalar
from fuzzkern.runtime.randomness import seeded
from fuzzkern.runtime.reference.dispatch import is_machine_error
from fuzzkern.runtime.run import has_same_structure

Results = Mapping[str, torch.Tensor | None]


def prp_01_properties(seen: Observation) -> Violations:
    for each in applicable(seen):
        if failure := _failure(each, seen, seen.run.results):
            how, location = failure
            if _reference_breaks(each, seen):
                how += ". The reference's result breaks it too"
            message = f"{each.name} {how}"
            yield Violation(
                "PRP-01", "false", "", message, each.name, location, backward=each.backward
            )


def applicable(seen: Observation) -> list[Property]:
    """The properties for which the call gave all that they name, and not from stray memory."""
    run, waive = seen.run, seen.target.waive
    if not seen.target.ensures or not run.forward_sound or run.device_lost:
        return []
    if seen.target.has_reference and not has_same_structure(run, seen.expected):
        return []
    tensors = (p for p, out in run.outputs.items() if torch.is_tensor(out) or is_scalar(out))
    if not (run.results and all(place in run.results for place in tensors)):
        return []
    causes = (*call_checks.mem_01_bounds(seen), *call_checks.mem_02_initialised(seen))
    if not all(cause.waiver(waive) for cause in causes):
        return []
    found = {input_name(name) for name in seen.call.grad if places.gradient(name) in run.results}
    # For a tensor that is passed twice, autograd gives only the sum of two gradients.
    arguments = [id(argument) for argument in seen.call.arguments.values()]
    single = {name for name in found if arguments.count(id(seen.call.arguments[name])) == 1}
    return [
        each
        for each in seen.target.ensures
        if (found or not each.backward) and single.issuperset(each.gradients.values())
    ]


def broken_by_reference(seen: Observation) -> str | None:
    """The name of a property that the reference's own results break."""
    return next((each.name for each in applicable(seen) if _reference_breaks(each, seen)), None)


def _reference_breaks(each: Property, seen: Observation) -> bool:
    if not seen.target.has_reference:
        return False
    expected = seen.expected
    rounded = {place: want.to(expected.dtypes[place]) for place, want in expected.results.items()}
    try:
        return _failure(each, seen, rounded) is not None
    except HarnessError:  # It was written for the kernel's results.
        return False


def _failure(each: Property, seen: Observation, results: Results) -> tuple[str, str] | None:
    """How the property fails, and its `file:line`, or None if it holds."""
    target, arguments = seen.target, _arguments(each, seen, results)
    code = getattr(each.function, "__code__", None)
    location = (
        f"{code.co_filename}:{code.co_firstlineno}" if code else f"{target.file}:{target.line}"
    )
    try:
        with seeded(seen.call.device, seen.call.seed + 2):
            answer = each.function(**arguments)
    except AssertionError as error:
        frame = user_frame(error)
        said = " ".join(str(error).split()) or (frame.line if frame else "")
        location = f"{frame.filename}:{frame.lineno}" if frame else location
        return f"fails an assertion: {said}"[:500], location
    except Exception as error:
        if is_machine_error(error):
            raise Unrunnable(f"{describe(error, location)} (in ensures)") from error
        raise HarnessError(f"{describe(error, location)} (in ensures)") from error
    if answer is None:  # Its assertions held.
        return None
    if isinstance(answer, bool | np.bool_ | np.ndarray):
        answer = torch.as_tensor(answer)
    if not isinstance(answer, torch.Tensor) or answer.dtype is not torch.bool:
        given = getattr(answer, "dtype", type(answer).__name__)
        raise HarnessError(f"{location}: ensures must give a bool or a bool tensor, not {given}")
    return None if answer.all() else (f"is false{_where(~answer, results)}", location)


def _where(false: torch.Tensor, results: Results) -> str:
    if not false.dim():
        return ""
    found = false.nonzero()
    index = tuple(found[0].tolist())
    values = [
        f"{place} is {got[index].item():.9g}"
        for place, got in results.items()
        if got is not None and got.shape == false.shape
    ]
    there = f", where {' and '.join(values[:3])}" if values else ""
    return f" for {len(found)} of {false.numel()} elements, first at {list(index)}{there}"


def _arguments(each: Property, seen: Observation, results: Results) -> dict[str, Any]:
    """Copies, so that a property may change what it is given."""
    call, outputs = seen.call.logical, seen.run.outputs

    def copy(name: str, operand: Operand) -> torch.Tensor:
        return operand.values.to(operand.dtype, copy=True, memory_format=torch.contiguous_format)

    def given(name: str, make: Callable[[str, Operand], torch.Tensor]) -> Any:
        return replace(call, arguments={name: call.arguments[name]}).bind(make)[name]

    def gradient(name: str, operand: Operand) -> torch.Tensor:
        got = results.get(places.gradient(name))  # None is how autograd says zero.
        return torch.zeros_like(copy(name, operand)) if got is None else got.clone()

    def updated(name: str, operand: Operand) -> torch.Tensor:
        got = results.get(places.updated(name))
        return copy(name, operand) if got is None else got.clone()

    def output(place: str) -> Any:
        if (got := results.get(place)) is None:
            return outputs[place]
        return got.item() if is_scalar(outputs[place]) else got.clone()

    def upstream(place: str) -> torch.Tensor | None:
        order = list(seen.expected.outputs if seen.target.has_reference else outputs)
        if place in order and (made := call.gradients.get(order.index(place))):
            return copy(place, made)
        return torch.zeros_like(out) if torch.is_tensor(out := outputs[place]) else None

    def argument(name: str) -> Any:
        if name == OUT or (name == UPSTREAM and each.upstream):
            return places.filled(seen.run.returned, output if name == OUT else upstream)
        if name in each.gradients:
            return given(each.gradients[name], gradient)
        return given(each.updated[name], updated) if name in each.updated else given(name, copy)

    return {name: argument(name) for name in each.parameters}
