"""Finds the launch that faults a GPU, and makes sure that it faults without probes too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuzzkern.model.executor import Effort, ExecRequest, ExecResult
from fuzzkern.model.verdict import Verdict

_MOST_TRIES = 4


def pin_fault(run: Callable[[ExecRequest], ExecResult], request: ExecRequest) -> ExecResult:
    """Runs the request. To confirm a device fault, runs it again and waits for each launch.

    An instrumented kernel that faults is then given up, so the next try launches it as written.
    """
    first = run(request)
    if request.effort is not Effort.CONFIRM or not _is_fault(first.verdict):
        return first
    probes_faulted = False
    for _ in range(_MOST_TRIES):
        again = run(replace(request, blocking=True))
        if not again.verdict.device_lost or again.verdict.outcome != "invalid":
            # Waiting can hide a race between streams, which is the kernel's fault all the same.
            return again if probes_faulted or _is_fault(again.verdict) else first
        probes_faulted = True
    return again


def _is_fault(verdict: Verdict) -> bool:
    return any((v.gate, v.kind) == ("RUN-01", "device") for v in verdict.violations)
