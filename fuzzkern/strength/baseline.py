"""In a worker: fuzzes the unchanged kernels, to learn their source and which cases run what."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import asdict, replace
from types import FunctionType
from typing import Any

from fuzzkern.backends.triton import planting
from fuzzkern.harness.target import Target
from fuzzkern.model.executor import ExecRequest, ExecResult
from fuzzkern.strength.search import Search, reach_of
from fuzzkern.workers.shared_status import SharedStatus

_COMPILER_SHARE = 0.8
"""Of a timed search. The rest finds further cases for the builds that there are."""
_searches: dict[int, _Baseline] = {}


def explore(
    target: Target,
    device: str,
    status: SharedStatus,
    seed: int,
    starts: list[str],
    seconds: float,
    cases: int,
    is_timed: bool,
) -> dict[str, Any]:
    """A job that goes on with the search of this seed. Returns what is new since the last one."""
    if seed not in _searches:
        _searches[seed] = _Baseline(target, device, status, seed, is_timed)
    return _searches[seed].explore(starts, seconds, cases)


class _Baseline:
    def __init__(
        self, target: Target, device: str, status: SharedStatus, seed: int, is_timed: bool
    ) -> None:
        self._target, self._is_timed, self._is_compiled = target, is_timed, device != "cpu"
        self._search = Search(target, device, status, seed, {}, self._execute, True)
        if is_timed:
            self._search.share_the_device()
        self._kernels: dict[FunctionType, None] = dict.fromkeys(reach_of(target.kernel).kernels)
        self._tags: set[object] = set()
        self._began, self._compiling = time.monotonic(), 0.0
        self._news: dict[str, Any] = {}
        self._is_start = False

    def explore(self, starts: list[str], seconds: float, cases: int) -> dict[str, Any]:
        news = self._news = {"cases": 0, "passed": 0, "known": [], "failing": [], "lost": False}
        end, waiting = time.monotonic() + seconds, deque(starts)

        def is_over() -> bool:
            is_late = news["cases"] and time.monotonic() > end
            return bool(is_late or news["cases"] >= cases or news["lost"])

        def given() -> str | None:
            self._is_start = bool(waiting)
            return waiting.popleft() if waiting else None

        self._search.fuzz(is_over, given)
        sources = [asdict(source) for source in planting.sources(self._kernels)]
        news["seconds"] = time.monotonic() - end + seconds
        return news | {"starts": [*waiting], "sources": sources, "learned": self._search.learned}

    def _execute(self, request: ExecRequest) -> ExecResult:
        is_due = self._is_start or not self._is_timed or not self._news["cases"]
        has_time = self._compiling < _COMPILER_SHARE * (time.monotonic() - self._began)
        request = replace(request, may_compile=is_due or has_time)
        sample = self._search.sample(request, guides=lambda sample: True)
        verdict, news = sample.verdict, self._news
        self._compiling += sample.trace.compile_seconds
        if sample.result.needs_compile is not None:
            return sample.result
        self._kernels |= dict.fromkeys(sorted(sample.trace.kernels, key=lambda f: f.__name__))
        news["cases"] += 1
        news["lost"] = verdict.device_lost
        news["failing"] += (f"{v.gate}:{v.kind}" for v in verdict.violations)
        if verdict.outcome != "judged":
            news["note"] = f"{verdict.outcome}: {verdict.note[:300]}"
        elif not verdict.device_lost:
            news["passed"] += not verdict.violations
            known = sample.known(self._target)
            tags: set[object] = {(tag, bool(verdict.violations)) for tag in known.tags()}
            if self._is_compiled:  # Each build gets a varied set of its own.
                tags |= {(build, tag) for build in known.builds.values() for tag in known.traits}
            if not tags <= self._tags:
                self._tags |= tags
                news["known"].append(asdict(known))
        return sample.result
