"""Launching a compiled kernel's twin in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton.runtime import driver

from fuzzkern.backends.triton import cache
from fuzzkern.backends.triton.errors import hook_code
from fuzzkern.backends.triton.grid import Grid
from fuzzkern.backends.triton.instrument.kernel import twin_of
from fuzzkern.backends.triton.instrument.report import Report
from fuzzkern.model.trace import Trace

_reports: dict[int, Report] = {}


def launch(plain: Any, grid: Grid, values: Sequence[Any], trace: Trace) -> str:
    """Launch the twin if there is one, and otherwise `plain`. Returns the feedback."""
    twin = twin_of(plain)
    if not isinstance(twin, str):
        with hook_code():
            parameters = _report().parameters(twin, values, trace)
        try:
            twin.kernel[grid](*values, *parameters)
        except RuntimeError as error:  # Fewer blocks of a twin may fit in a cooperative launch.
            plain[grid](*values)  # If this fails as well, the twin is not to blame.
            plain.fuzzkern_twin = cache.reason(error)
            return f"launch only: {plain.fuzzkern_twin}"
        return "probes"
    plain[grid](*values)
    return f"launch only: {twin}"


def _report() -> Report:
    device = driver.active.get_current_device()
    if device not in _reports:
        _reports[device] = Report(driver.active.get_active_torch_device())
    return _reports[device]
