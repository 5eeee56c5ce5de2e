"""Makes a call's upstream gradients without judging it, for a script that has to hold them."""

from __future__ import annotations

import math

from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.kernel import Conditions, Runner
from fuzzkern.runtime.reference.expected import Expected, run_reference
from fuzzkern.runtime.tiled.call import judged_call
from fuzzkern.runtime.tiled.runner import TiledRunner


def call_with_upstream(target: Target, case: Case, device: str) -> Call:
    """The call that the kernel gets, with its `gradients`."""
    call = judged_call(target, case, device)
    if not case.periods:
        make_upstream(target, call)
        return call
    expected = run_reference(target, call, math.inf)
    runner = Runner(target, call, expected, Clock(), math.inf, forward_only=True)
    tiled = TiledRunner.of(runner, case, math.inf)
    if call.grad and not target.has_reference:
        tiled.first_run(Conditions(), profiled=False)
    return tiled.whole


def make_upstream(target: Target, call: Call) -> Expected:
    """Fills in `call.gradients`, whose shapes are those of the outputs.

    With no reference, only the kernel's forward pass can tell them.
    """
    expected = run_reference(target, call, math.inf)
    if call.grad and not target.has_reference:
        runner = Runner(target, call, expected, Clock(), math.inf, forward_only=True)
        runner.first_run(Conditions(), profiled=False)
    return expected
