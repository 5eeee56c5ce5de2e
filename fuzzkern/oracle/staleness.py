"""Puts new values in tensors that the kernel has just seen, and looks for the old answer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from fuzzkern.execution.call import Call
from fuzzkern.execution.kernel import Run, Runner
from fuzzkern.execution.memory import is_far
from fuzzkern.execution.reference import Expected, run_reference
from fuzzkern.execution.trace import Unrunnable
from fuzzkern.oracle.compare import Comparison
from fuzzkern.spec.inputs import TensorInput

Compare = Callable[[Call, Expected, Run], Comparison]


def stale_output(runner: Runner, latest: Run, compare: Compare) -> str | None:
    """An output that is wrong for the new values, and right had some input kept its old ones."""
    operands = dict(runner.call.operands())
    if runner.target.inplace or any(is_far(o.values.shape, o.strides) for o in operands.values()):
        return None
    floats = (name for name, own in operands.items() if own.values.is_floating_point())
    if not any(_may_reverse(runner, name) for name in floats):
        return None
    second = replace(runner, call=_renewed(runner, operands)).run(latest.conditions, reuse=latest)
    if second.device_lost:
        raise Unrunnable("the device failed on the reversed inputs")

    def compared(names: Collection[str]) -> Comparison | None:
        call = _renewed(runner, names)
        try:
            expected = run_reference(runner.target, call, runner.allowance, runner.expected.fused)
        except Exception:  # Reversed, the inputs are not valid.
            return None
        shapes = {place: want.shape for place, want in expected.results.items()}
        same = all(
            got is not None and got.shape == shapes.get(p) for p, got in second.results.items()
        )
        return compare(call, expected, second) if same else None

    # A kernel that is simply wrong may well give zeros twice.
    now = compared(operands)
    wrong = [m.place for m in now.mismatches if m.kind == "value" and m.actual] if now else []
    for renewed in [(), *(operands.keys() - {name} for name in operands)] if wrong else ():
        then = compared(renewed)
        # Nearly exactly right, so that a wide budget cannot pass for an explanation.
        if now and then and not then.mismatches and not then.undecidable:
            if then.drift * 100 < now.drift:
                return wrong[0]
    return None


def _renewed(runner: Runner, names: Collection[str]) -> Call:
    def reversed_values(name: str, values: torch.Tensor) -> torch.Tensor:
        is_new = name in names and _may_reverse(runner, name)
        return values.flip(list(range(values.dim()))) if is_new else values

    return replace(runner.call.mapped(reversed_values), grad=())


def _may_reverse(runner: Runner, name: str) -> bool:
    """Reversing keeps a declared range, but not whatever a transform established."""
    spec = runner.target.inputs[name]
    return not (isinstance(spec, TensorInput) and (spec.transform or spec.derive or spec.parameter))
