"""Reads, from the stack that a timed-out worker logged, whether its reference is what hung."""

from __future__ import annotations

from fuzzkern.harness.loading import is_user_code
from fuzzkern.model.clock import Phase
from fuzzkern.workers.deaths import Death

_ONE_OFF_WORK = ("<frozen importlib", "/torch/_dynamo/convert_frame", "/triton/compiler/")


def stalled_reference(death: Death) -> str:
    """A message that names the line at which the reference, or a transform, hung; else empty."""
    if (death.how, death.phase) != ("timeout", Phase.OURS):
        return ""
    frames = death.stack
    at = [f", at {file}:{line} in {name}" for file, line, name in frames if is_user_code(file)]
    if any(function == "run_reference" for _, _, function in frames):
        return f"the reference did not return within {death.detail}{''.join(at[:1])}"
    if at and not any(file.endswith("/fuzzkern/oracle/witness.py") for file, _, _ in frames):
        return f"the harness did not return within {death.detail}{at[0]}"
    return ""


def was_loading_code(death: Death) -> bool:
    """Whether it was importing or compiling, which is slow only the first time."""
    return any(part in file for file, _, _ in death.stack for part in _ONE_OFF_WORK)
