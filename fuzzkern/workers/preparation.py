"""What a worker does while it stands by: it starts CUDA, and loads the code that cases will need.

CUDA loads each of torch's kernels at its first launch, and a worker's first cases launch hundreds.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from fuzzkern.backends import devices
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer.battery import battery
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.target import Target, target
from fuzzkern.inputs.tensor import tensor
from fuzzkern.model.executor import Effort, ExecRequest


def prepare(device: str, is_wanted: Callable[[], bool]) -> None:
    """Works until it is done, or until the worker `is_wanted`."""
    try:
        devices.activate(device)
        ordinary = _ordinary_target()
        executor = InProcessExecutor(ordinary, device)
        for request in _requests(ordinary):
            if is_wanted():
                break
            executor.run([request])
        if device != "cpu":
            torch.cuda.empty_cache()
    except Exception:  # If it matters, loading the harness or a case meets it again.
        traceback.print_exc()


def _requests(ordinary: Target) -> Iterator[ExecRequest]:
    """What the first cases of a search need comes first."""
    nominal = nominal_case(ordinary.domain)
    typical = (replace(nominal, dtype=dtype) for dtype in ordinary.domain.dtypes)
    for case in (*typical, *battery(ordinary.domain)):
        yield ExecRequest(case, effort=Effort.SEARCH)


def _common_operators(x: torch.Tensor) -> torch.Tensor:
    weights = (x - x.amax(-1, keepdim=True)).exp()
    norms = (x.square().mean(-1, keepdim=True) + 1).rsqrt()
    return (weights / weights.sum(-1, keepdim=True)) @ (x * norms).clamp(min=0).t()


def _ordinary_target() -> Target:
    declare = target(
        reference=_common_operators,
        inputs={"x": tensor("M N")},
        dims={"M": (1, 64), "N": (1, 64)},
        grad=["x"],
    )
    return declare(_common_operators)
