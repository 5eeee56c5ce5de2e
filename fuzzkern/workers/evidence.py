"""The worker's side of campaign/evidence.py. Each public function is a `WorkerExecutor.job`."""

from __future__ import annotations

import linecache
import math
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.nominal import completed, misfit
from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest, verdict_of
from fuzzkern.model.symptoms import recurs
from fuzzkern.model.trace import Unrunnable
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.history import case_statements
from fuzzkern.runtime.input_values import input_values
from fuzzkern.runtime.reach import reach
from fuzzkern.runtime.script import input_statements
from fuzzkern.workers import excerpts
from fuzzkern.workers.heat_map import heat_map

Json = dict[str, Any]
_LONGEST_TEXT = 2**15
_LARGEST_TRANSFORMED = 2**12
"""A transformed input is written out number by number, which takes long and would not be kept."""
_WIDER_ELEMENTS, _WIDER_ALLOWANCE = 2**17, 1e6
"""A second map is worth a second or two. The allowance is in estimated microseconds."""


def without_running(target: Target, device: str, clock: Clock, case: Json, violation: Json) -> Json:
    """Returns the code, harness and input statements, even if the kernel crashes or hangs."""
    fitted = _fitted(case, target)
    harness = "".join(linecache.getlines(target.file))
    texts = {"statements": _statements(target, fitted, device, clock), "harness": harness}
    functions = reach(target.kernel).functions
    if violation["backward"]:
        functions.sort(key=lambda function: function.__name__ != "backward")
    code = excerpts.around(violation["location"]) or excerpts.of(functions)
    texts = {key: text for key, text in texts.items() if 0 < len(text) <= _LONGEST_TEXT}
    return {"code": code, "values": _values(target, fitted, device, clock), **texts}


def by_running(
    target: Target, device: str, clock: Clock, case: Json, violation: Json, tries: int
) -> Json:
    """Runs the case until it fails, and returns the heat maps and the suspect code."""
    fitted, stored = _fitted(case, target), Violation(**violation)
    failures = (_failure(target, fitted, device, clock, stored) for _ in range(tries))
    if not (failure := next(filter(None, failures), None)):
        return {"note": "it did not fail again while evidence was gathered"}
    found, seen = failure
    code = excerpts.around(found.location) or excerpts.of(_suspects(found, seen))
    return {"maps": _maps(fitted, found, seen)} | ({"code": code} if code else {})


def wider_maps(
    target: Target, device: str, clock: Clock, case: Json, violation: Json
) -> list[Json]:
    """Returns the heat maps of a larger case, if that is cheap and it still fails."""
    fitted = _fitted(case, target)
    if fitted.is_far or fitted.is_large or target.domain.elements(fitted.dims) > _WIDER_ELEMENTS:
        return []
    failure = _failure(target, fitted, device, clock, Violation(**violation), _WIDER_ALLOWANCE)
    return _maps(fitted, *failure) if failure else []


def _fitted(case: Json, target: Target) -> Case:
    fitted = completed(Case.from_json(case), target.domain)
    if reason := misfit(fitted, target.domain):
        raise HarnessError(f"the harness had changed: {reason}")
    return fitted


def _statements(target: Target, case: Case, device: str, clock: Clock) -> str:
    if case.is_large:
        return case_statements(target, case, device)
    sizes = (
        math.prod(target.domain.shape(name, case.dims))
        for name, spec in target.domain.arrays.items()
        if spec.transform
    )
    if sum(sizes) > _LARGEST_TRANSFORMED:
        return ""
    clock.enter(Phase.OURS)
    try:
        return input_statements(target, case, device)
    except Unrunnable:
        return ""
    finally:
        clock.enter(Phase.IDLE)


def _values(target: Target, case: Case, device: str, clock: Clock) -> dict[str, str]:
    clock.enter(Phase.OURS)
    try:
        return input_values(target, case, device)
    except Unrunnable:
        return {}
    finally:
        clock.enter(Phase.IDLE)


def _failure(
    target: Target,
    case: Case,
    device: str,
    clock: Clock,
    stored: Violation,
    cost_limit: float = math.inf,
) -> tuple[Violation, Observation] | None:
    seen: list[Observation] = []
    executor = InProcessExecutor(target, device, clock, on_observation=seen.append)
    verdict = verdict_of(executor, ExecRequest(case, cost_limit=cost_limit))
    if verdict.device_lost:
        raise HarnessError("the device faulted")  # That ends this worker, which is of no more use.
    found = recurs(stored, verdict)
    return (found, seen[0]) if found and seen else None


def _maps(case: Case, violation: Violation, seen: Observation) -> list[Json]:
    drawn = heat_map(violation, seen)
    return [{"dims": dict(case.dims), "dtype": case.dtype, **drawn}] if drawn else []


def _suspects(violation: Violation, seen: Observation) -> list[Any]:
    """The Triton kernels that ran: the one that is named, or else from the failing pass's end."""
    order = list(seen.run.trace.feedback)
    kernels = [kernel for kernel in seen.run.trace.kernels if kernel.__name__ in order]
    if named := [kernel for kernel in kernels if kernel.__name__ == violation.place]:
        return named
    return sorted(kernels, key=lambda k: order.index(k.__name__), reverse=violation.backward)
