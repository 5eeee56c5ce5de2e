"""Runs the reference on inputs that a check has changed, and that it may therefore refuse."""

from __future__ import annotations

from fuzzkern.harness.target import Target
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.trace import Unrunnable
from fuzzkern.model.verdict import IN_THE_REFERENCE
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.reference.dispatch import is_machine_error
from fuzzkern.runtime.reference.expected import Expected, run_reference


def expected_for(
    target: Target, call: Call, allowance: float, fast: bool = False
) -> Expected | None:
    """None if the reference itself refuses the inputs. No other failure skips the check."""
    try:
        return run_reference(target, call, allowance, fast)
    except ReferenceRaised as error:
        if error.__cause__ and is_machine_error(error.__cause__):
            raise Unrunnable(f"{error} {IN_THE_REFERENCE}") from error
        return None
