"""Finds the launch that faults a GPU, and makes sure that a fault or a hang needs no probes."""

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
    return pinned(run, request, first) if request.effort is Effort.CONFIRM else first


def pinned(
    run: Callable[[ExecRequest], ExecResult], request: ExecRequest, first: ExecResult
) -> ExecResult:
    """What `pin_fault` gives once the request's `first` result is known, whatever its effort."""
    if not _is_fault(first.verdict):
        return first
    probes_faulted = False
    for _ in range(_MOST_TRIES):
        again = run(replace(request, blocking=True))
        if again.verdict.blames_reference:
            return again
        if not again.verdict.device_lost or again.verdict.outcome != "invalid":
            # Waiting can hide a race between streams, which is the kernel's fault all the same.
            return again if probes_faulted or _is_fault(again.verdict) else first
        probes_faulted = True
    return again


def hang_as_written(
    run: Callable[[ExecRequest], ExecResult], request: ExecRequest, result: ExecResult
) -> ExecResult:
    """To confirm a hang on a GPU, runs the case again with no rewritten kernel."""
    has_hung = any(violation.gate == "RUN-02" for violation in result.verdict.violations)
    if not (has_hung and request.effort is Effort.CONFIRM and request.probes):
        return result
    again = run(replace(request, probes=False, case=replace(request.case, delay=0)))
    if again.verdict.violations or again.verdict.outcome != "judged":
        return again
    return ExecResult(Verdict("invalid", note="it hung with probes inside, and not without"))


def _is_fault(verdict: Verdict) -> bool:
    return any((v.gate, v.kind) == ("RUN-01", "device") for v in verdict.violations)
