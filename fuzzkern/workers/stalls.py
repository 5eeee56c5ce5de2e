"""Reads, from the stack that a timed-out worker logged, whether its reference is what hung."""

from __future__ import annotations

import re

from fuzzkern.harness.loading import is_user_code
from fuzzkern.model.clock import Phase
from fuzzkern.workers.deaths import Death

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ONE_OFF_WORK = ("<frozen importlib", "/torch/_dynamo/convert_frame", "/triton/compiler/")


def stalled_reference(death: Death) -> str:
    """A message that names the line at which the reference, or a transform, hung; else empty."""
    if (death.how, death.phase) != ("timeout", Phase.OURS):
        return ""
    frames = _stack(death)
    at = [f", at {file}:{line} in {name}" for file, line, name in frames if is_user_code(file)]
    if any(function == "run_reference" for _, _, function in frames):
        return f"the reference did not return within {death.detail}{''.join(at[:1])}"
    if at and not any(file.endswith("/fuzzkern/oracle/witness.py") for file, _, _ in frames):
        return f"the harness did not return within {death.detail}{at[0]}"
    return ""


def last_line(death: Death) -> str:
    """The file and line of the innermost frame in the user's code; empty if none was logged."""
    places = (f"{file}:{line}" for file, line, _ in _stack(death) if is_user_code(file))
    return next(places, "")


def was_loading_code(death: Death) -> bool:
    """Whether it was importing or compiling, which is slow only the first time."""
    return any(part in file for file, _, _ in _stack(death) for part in _ONE_OFF_WORK)


def _stack(death: Death) -> list[tuple[str, str, str]]:
    """Innermost first."""
    _, found, dump = death.log.rpartition("Fatal Python error")
    return _FRAME.findall(dump.rpartition("Current thread")[2]) if found else []
