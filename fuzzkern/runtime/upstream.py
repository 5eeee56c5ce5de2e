"""Makes a call's upstream gradients without judging it, for a script that has to hold them."""

from __future__ import annotations

import math

from fuzzkern.harness.target import Target
from fuzzkern.model.clock import Clock
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.kernel import Conditions, Runner
from fuzzkern.runtime.reference.expected import Expected, run_reference


def make_upstream(target: Target, call: Call) -> Expected:
    """Fills in `call.gradients`, whose shapes are those of the outputs.

    With no reference, only the kernel's forward pass can tell them.
    """
    expected = run_reference(target, call, math.inf)
    if call.grad and not target.has_reference:
        runner = Runner(target, call, expected, Clock(), math.inf, forward_only=True)
        runner.first_run(Conditions(), profiled=False)
    return expected
