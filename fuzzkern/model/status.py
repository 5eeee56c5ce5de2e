"""A finding's status, from what runs have seen and what people have marked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

FAILING = ("open", "confirmed", "regressed")
"""The statuses that ask for attention, and make the exit code 1."""
MARKS = ("open", "confirmed", "ignored", "fixed")
"""Those that a person can give."""
STATUSES = (*FAILING, "ignored", "fixed")
HIDDEN = ("duplicate", "waived")
"""Statuses of findings that are kept, so that their ids resolve, but not listed."""


@dataclass(frozen=True)
class Event:
    """A change of status."""

    finding: str
    time: str
    status: str
    manual: bool = False
    note: str = ""
    kernel: str = ""
    """The hash of the kernel's source files at the time."""
    git_commit: str = ""
    device: str = ""


def after(status: str | None, seen: str) -> str:
    """The status once a run has `seen` the finding fixed, hidden, or else failing.

    A person may have marked it since the run read it, so a run never restores an old mark.
    """
    if status is None:
        return seen
    if "duplicate" in (status, seen):
        return "duplicate"
    if status == "ignored":  # Even if it passes: to fail again would make it news.
        return status
    if seen in ("fixed", "waived"):
        return seen
    return {"fixed": "regressed", "waived": "open"}.get(status, status)


def outcome(events: Iterable[Event]) -> tuple[str | None, str]:
    """The status and the note that a history leads to."""
    status, note = None, ""
    for event in sorted(events, key=lambda event: event.time):
        status = event.status if event.manual else after(status, event.status)
        note = event.note if event.manual else note
    return status, note
