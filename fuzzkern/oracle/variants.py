"""Runs the reference on inputs that a check has changed, and that it may therefore refuse."""

from __future__ import annotations

from fuzzkern.execution.blame import ReferenceRaised
from fuzzkern.execution.call import Call
from fuzzkern.execution.dispatch import is_machine_error
from fuzzkern.execution.reference import Expected, run_reference
from fuzzkern.execution.trace import Unrunnable
from fuzzkern.spec.target import Target


def expected_for(
    target: Target, call: Call, allowance: float, fast: bool = False
) -> Expected | None:
    """None if the reference itself refuses the inputs. No other failure skips the check."""
    try:
        return run_reference(target, call, allowance, fast)
    except ReferenceRaised as error:
        if error.__cause__ and is_machine_error(error.__cause__):
            raise Unrunnable(f"{error} (in the reference)") from error
        return None
