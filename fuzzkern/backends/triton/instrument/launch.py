"""Launching the instrumented kernel in place of the plain one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton.runtime import driver

from fuzzkern.backends.triton import cache, planting
from fuzzkern.backends.triton.errors import hook_code
from fuzzkern.backends.triton.grid import Grid
from fuzzkern.backends.triton.instrument.kernel import instrumented_kernel
from fuzzkern.backends.triton.instrument.report import Report
from fuzzkern.model.trace import Trace

_reports: dict[int, Report] = {}


def launch_instrumented(plain: Any, grid: Grid, values: Sequence[Any], trace: Trace) -> str:
    """Returns "" if the instrumented kernel ran. Otherwise launches `plain`, and returns why."""
    instrumented = instrumented_kernel(plain)
    if isinstance(instrumented, str):
        planting.refuse_without_probes(plain.name, instrumented)
        plain[grid](*values)
        return instrumented
    with hook_code():
        parameters = _report().parameters(instrumented, values, trace)
    try:
        instrumented.kernel[grid](*values, *parameters)
    except RuntimeError as error:  # With probes, fewer blocks may fit in a cooperative launch.
        planting.refuse_without_probes(plain.name, cache.reason(error))
        plain[grid](*values)  # If this fails as well, the probes are not to blame.
        plain.fuzzkern_instrumented = reason = cache.reason(error)
        return reason
    return ""


def _report() -> Report:
    device = driver.active.get_current_device()
    if device not in _reports:
        _reports[device] = Report(driver.active.get_active_torch_device())
    return _reports[device]
