"""Makes the earlier calls that a failure depends on, and writes them out for a script."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from fuzzkern.fuzzer.nominal import completed, misfit
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.target import Target
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.kernel import Conditions, Runner
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.runtime.script import input_statements

_BLOCK_GAP = "\n\n\n"


def fitted(case: Case, domain: Domain) -> tuple[Case, str | None]:
    """The case and its history with defaults filled in, and why the harness refuses any of it."""
    history = tuple(replace(call, case=completed(call.case, domain)) for call in case.history)
    case = replace(completed(case, domain), history=history)
    reasons = (misfit(part, domain) for part in (case, *(call.case for call in history)))
    return case, next(filter(None, reasons), None)


def call_earlier(target: Target, call: Call, times: int, clock: Clock) -> None:
    """Calls the kernel, forward and backward, only for the state that it leaves behind."""
    clock.enter(Phase.OURS)
    with contextlib.suppress(ReferenceRaised, Unrunnable):
        # The reference's outputs decide the upstream gradients.
        expected = run_reference(target, call, math.inf, fast=True)
        for _ in range(times):
            Runner(target, call, expected, clock, math.inf).run(Conditions())


def case_statements(target: Target, case: Case, device: str) -> str:
    """Source that defines `inputs` and `upstream`, and `earlier_calls` if there are any.

    For a large case it defines `case` instead, from which `fk.check` builds them.
    """
    if case.is_large:
        return f"case = {case.dumps()!r}"
    if not case.history:
        return input_statements(target, case, device)
    helpers: dict[str, None] = {}

    def body(of: Case) -> str:
        *functions, statements = input_statements(target, of, device).split(_BLOCK_GAP)
        helpers.update(dict.fromkeys(functions))
        return statements

    parts = ["earlier_calls = []"]
    for earlier in case.history:
        fields = f"'times': {earlier.times}, 'config': {earlier.case.config}"
        append = f"earlier_calls.append({{'inputs': inputs, 'upstream': upstream, {fields}}})"
        parts.append(f"{body(earlier.case)}\n{append}")
    parts.append(body(case))
    return _BLOCK_GAP.join([*helpers, "\n\n".join(parts)])
