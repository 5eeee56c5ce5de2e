"""The worker's side of campaign/large_cases.py. Each public function is a `WorkerExecutor.job`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fuzzkern.executors import large_cases, memory_needs
from fuzzkern.fuzzer import size_goals
from fuzzkern.fuzzer.nominal import completed, misfit
from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase

Json = dict[str, Any]


def goals(target: Target, device: str, clock: Clock) -> list[Json]:
    with _timed(clock):
        return [asdict(goal) for goal in size_goals.goals(target.domain)]


def case_for(target: Target, device: str, clock: Clock, goal: Json) -> Json | None:
    with _timed(clock):
        case = large_cases.case_for(target, device, size_goals.Goal(**goal))
        return _described(target, device, case) if case else None


def fitted(target: Target, device: str, clock: Clock, start: Json) -> Json:
    with _timed(clock):
        case = completed(Case.from_json(start), target.domain)
        if not misfit(case, target.domain):  # If it does not fit the harness, its run says so.
            case = large_cases.fitted(target, device, case)
        return _described(target, device, case)


def random_case(target: Target, device: str, clock: Clock, **drawing: Any) -> Json:
    with _timed(clock):
        return _described(target, device, large_cases.random_case(target, device, **drawing))


def _described(target: Target, device: str, case: Case) -> Json:
    """The case, and the elements of its largest tensor."""
    return {"case": case.to_json(), "largest": memory_needs.largest(target, case, device)}


@contextlib.contextmanager
def _timed(clock: Clock) -> Iterator[None]:
    clock.enter(Phase.OURS)
    try:
        yield
    finally:
        clock.enter(Phase.IDLE)
