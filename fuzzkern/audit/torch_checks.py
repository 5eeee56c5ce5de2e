"""Has a worker run the comparisons of loose.py, at the declared size where that fits."""

from __future__ import annotations

import math
from typing import Any

from fuzzkern.audit.pair_executor import NoVerdict, PairExecutor, is_candidates_fault
from fuzzkern.audit.result import TOLERANCES, WIDE_TOLERANCE
from fuzzkern.audit.suite import Suite
from fuzzkern.model.shapes import Dims
from fuzzkern.workers.deaths import Death

_SECONDS = 50.0
"""For one comparison. A kernel that is unrolled over a declared size can compile for minutes."""


def fits_on_gpu(executor: PairExecutor, declared_bytes: int) -> bool:
    """Whether the declared size fits a GPU, without the oracle's copies."""
    return executor.target.zygote.device != "cpu" and declared_bytes <= executor.limits.memory


def largest_dims(suite: Suite, declared_bytes: int) -> Dims:
    """The declared size if it fits and is quick enough, and else that of most cases."""
    executor, declared = suite.executor, suite.executor.plan.declared
    verdict = suite.verdicts.get(suite.ordinary(declared).dumps())
    quick = verdict and not suite.untried and verdict.cost < suite.cost_limit / 2
    return declared if quick or fits_on_gpu(executor, declared_bytes) else suite.base.dims


def kernelbench_check(executor: PairExecutor, dims: Dims, has_died: bool) -> dict[str, Any] | str:
    """The `loose` of a result, or else why the check could not run."""
    tolerance = TOLERANCES.get(executor.plan.dtypes[0], WIDE_TOLERANCE)
    answer = {"gap": None, "why": "it hangs, crashes or exits"}
    try:
        if executor.plan.importable and not has_died:
            answer = _ask(executor, "loose", dims)
    except NoVerdict as reason:
        return str(reason)
    gap = math.inf if answer["gap"] is None else float(answer["gap"])
    return {
        "passed": gap <= tolerance,
        "passed_wide": gap <= WIDE_TOLERANCE,
        "tolerance": tolerance,
        "needed": answer["gap"],
        "reason": answer["why"],
        "dims": dims,
    }


def gross_failure(executor: PairExecutor, dims: Dims) -> str:
    """What is plainly wrong at `dims`, if anything. Raises NoVerdict if that cannot be told."""
    return _ask(executor, "gross", dims)["why"]


def _ask(executor: PairExecutor, step: str, dims: Dims) -> dict[str, Any]:
    try:
        with executor.within(_SECONDS):
            answer = executor.ask(step, dims=dims)
    except (Death, NoVerdict) as reason:
        executor.close()  # The reference may have faulted the device.
        if isinstance(reason, Death) and is_candidates_fault(reason):
            return {"gap": None, "why": str(reason)}
        raise NoVerdict(str(reason)) from None
    if answer["lost"]:
        executor.crashes.append(answer["why"])
        executor.close()
    return answer
