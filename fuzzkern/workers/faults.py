"""Finds the launch that faults a GPU, and makes sure that it is the kernel's and not its twin's."""

from __future__ import annotations

from collections.abc import Callable

from fuzzkern.model.verdict import Verdict

_MOST_TRIES = 4


def pinned(verdict: Verdict, blocking: Callable[[], Verdict]) -> Verdict:
    """`blocking` runs the case again in a fresh worker, and waits for each launch.

    A twin that faults is given up there, so that the next try launches the kernel as written.
    """
    if not _is_fault(verdict):
        return verdict
    twin_faulted = False
    for _ in range(_MOST_TRIES):
        again = blocking()
        if not again.device_lost or again.outcome != "invalid":
            # Waiting can hide a race between streams, which is the kernel's fault all the same.
            return again if twin_faulted or _is_fault(again) else verdict
        twin_faulted = True
    return again


def _is_fault(verdict: Verdict) -> bool:
    return any((own.gate, own.kind) == ("RUN-01", "device") for own in verdict.violations)
