"""Puts new values in tensors that the kernel has just seen, and looks for the old answer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch

from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import InputType, input_name
from fuzzkern.model.trace import Unrunnable
from fuzzkern.oracle.compare import Comparison
from fuzzkern.oracle.variants import expected_for
from fuzzkern.runtime.call import Call, Operand, operands_in, redrawn
from fuzzkern.runtime.kernel import Run, Runner
from fuzzkern.runtime.memory import bits, is_far
from fuzzkern.runtime.reference.expected import Expected
from fuzzkern.runtime.repeats import differing

Compare = Callable[[Call, Expected, Run], Comparison]
_SEED = 7919
"""The same for every call, so that an exported script draws what the search drew."""


def stale_output(runner: Runner, latest: Run, compare: Compare) -> str | None:
    """Returns an output that is wrong for the new values, but right for some old input."""
    operands = dict(runner.call.operands())
    if runner.target.inplace or any(is_far(o.values.shape, o.strides) for o in operands.values()):
        return None
    domain = runner.target.domain
    # What is built from an input, such as a mask or a maximum, would not follow its new values.
    sources = {needed for needs in domain.needs.values() for needed in needs}
    for name, argument in runner.call.arguments.items():
        if name in sources:
            fixed = {operand for _, operand in operands_in(name, argument)}
            operands = {label: x for label, x in operands.items() if x not in fixed}
    new = {
        name: values
        for position, (name, operand) in enumerate(operands.items())
        if (values := _other_values(domain.inputs[input_name(name)], operand, position)) is not None
    }
    if not new:
        return None
    second = replace(runner, call=_renewed(runner.call, new)).run(latest.conditions, reuse=latest)
    if second.device_lost:
        raise Unrunnable("the device failed on new values in the same tensors")
    if not runner.target.has_reference:
        return _differs_in_new_tensors(replace(runner, call=_renewed(runner.call, new)), second)

    def compared(names: Collection[str]) -> Comparison | None:
        call = _renewed(runner.call, {name: new[name] for name in names})
        expected = expected_for(runner.target, call, runner.allowance, runner.expected.fused)
        if expected is None:
            return None
        shapes = {place: want.shape for place, want in expected.results.items()}
        same = all(
            got is not None and got.shape == shapes.get(p) for p, got in second.results.items()
        )
        return compare(call, expected, second) if same else None

    # A kernel that is simply wrong may well give zeros twice.
    now = compared(new)
    wrong = [m.place for m in now.mismatches if m.kind == "value" and m.actual] if now else []
    for renewed in [(), *(new.keys() - {name} for name in new)] if wrong else ():
        then = compared(renewed)
        # Nearly exactly right, so that a wide budget cannot pass for an explanation.
        if now and then and not (then.mismatches or then.undecidable or then.unsettled):
            if then.drift * 100 < now.drift:
                return wrong[0]
    return None


def _differs_in_new_tensors(runner: Runner, reused: Run) -> str | None:
    """With no reference: an output on which two calls with new tensors agree, and `reused` not."""
    fresh = runner.run(reused.conditions)
    if reused.error or fresh.error or not (changed := differing(reused, fresh)):
        return None
    unsteady = differing(fresh, runner.run(reused.conditions))
    return next((place for place in changed if place not in unsteady), None)


def _renewed(call: Call, new: Mapping[str, torch.Tensor]) -> Call:
    return replace(call.mapped(lambda name, values: new.get(name, values)), grad=())


def _other_values(declared: InputType, operand: Operand, position: int) -> torch.Tensor | None:
    """Values for the same tensor that the harness also allows, or None if none are known.

    Reversing keeps a declared range. What a transform established takes a new draw through it.
    """
    values, spec = operand.values, declared.innermost
    if not isinstance(spec, ArrayInput) or spec.derive or spec.parameter:
        return None
    if not values.is_floating_point() or operand.is_dequantised:
        return None
    if spec.transform:
        return redrawn(operand, spec, _SEED + position)
    if operand.dead is not None:
        if 0 in operand.strides:
            return None
        flipped, live = bits(values).clone(), ~operand.dead
        flipped[live] = flipped[live].flip(0)
        return flipped.view(values.dtype)
    return bits(values).flip(list(range(values.dim()))).view(values.dtype)
