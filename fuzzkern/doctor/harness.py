"""The harness that `fuzzkern doctor` runs: a Triton kernel that is right unless it is too wide."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.backends import devices
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.target import Target
from fuzzkern.model.clock import Clock
from fuzzkern.model.executor import ExecRequest, verdict_of
from fuzzkern.model.trace import Trace
from fuzzkern.runtime import backend

_SOUND, _STRAYING = 5, 7


@triton.jit
def double_kernel(x: tl.tensor, y: tl.tensor, readable: int, width: int) -> None:
    lanes = tl.arange(0, 8)
    tl.store(y + lanes, 2 * tl.load(x + lanes, mask=lanes < readable), mask=lanes < width)


@fk.target(
    reference=lambda x: 2 * x,
    inputs={"x": fk.tensor("N")},
    dims={"N": [_SOUND, _STRAYING]},
    dtypes=["float32"],
)
def double(x: torch.Tensor) -> torch.Tensor:
    """The stray read stays in a guard zone and changes no result: only a probe can see it."""
    y, width = torch.empty_like(x), len(x)
    readable = width + 1 if width == _STRAYING else width
    double_kernel[(1,)](x, y, readable, width)
    return y


def survey(target: Target, device: str, clock: Clock) -> dict[str, Any]:
    found: dict[str, Any] = {**devices.environment(device), "built_for": torch.version.cuda}
    if device == "cpu":
        return found
    free, total = torch.cuda.mem_get_info(device)
    return found | {"free": free, "total": total}


def hooks(target: Target, device: str, clock: Clock) -> str:
    """This job and the next two return what is wrong, or nothing."""
    try:
        backend.self_test()
    except RuntimeError as error:
        return str(error)
    return ""


def launch(target: Target, device: str, clock: Clock) -> str:
    case = nominal_case(target.domain).with_dims({"N": _SOUND})
    verdict = verdict_of(InProcessExecutor(target, device, clock), ExecRequest(case))
    if verdict.violations:
        return verdict.violations[0].message
    return "" if verdict.outcome == "judged" else verdict.note


def probes(target: Target, device: str, clock: Clock) -> str:
    case = nominal_case(target.domain).with_dims({"N": _STRAYING})
    traces: list[Trace] = []
    executor = InProcessExecutor(target, device, clock, on_trace=traces.append)
    verdict = verdict_of(executor, ExecRequest(case))
    if not traces:
        return verdict.note
    if not traces[0].bad_access:
        return f"a stray read went unseen ({', '.join(traces[0].feedback.values()) or 'no launch'})"
    has_masks = any("mask:" in feature for feature in traces[0].features)
    return "" if has_masks else "masks gave no coverage"
