"""What triage may ask about a case besides its verdict: its facts, and the lines it reached."""

from __future__ import annotations

import contextlib
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from fuzzkern.executors.measurement import measured_facts
from fuzzkern.fuzzer.builtin_engine import nested_code
from fuzzkern.harness.target import Target
from fuzzkern.model.executor import ExecOptions
from fuzzkern.model.trace import Trace
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.backend import possible_features
from fuzzkern.runtime.branches import Branch, recording_branches
from fuzzkern.runtime.reach import reach


class Inspection:
    """Gathers `ExecResult.facts` and `ExecResult.lines` for one request, if it asks for them."""

    def __init__(
        self, target: Target, options: ExecOptions, on_observation: Callable[[Observation], None]
    ) -> None:
        self._target, self._options, self._on_observation = target, options, on_observation
        self._branches: dict[Branch, None] = {}
        self._facts: dict[str, Any] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the whole examination of the case."""
        if not self._options.branches:
            yield
            return
        with recording_branches(_launcher_code(self._target)) as self._branches:
            yield

    def observe(self, seen: Observation) -> None:
        self._on_observation(seen)
        if self._options.facts and not seen.run.device_lost:
            self._facts = measured_facts(seen.call, self._target.domain)

    def fields(self, trace: Trace) -> dict[str, Any]:
        """The fields of the `ExecResult`, given the first run's trace."""
        if not self._options.facts:
            return {}
        lines = [
            (site.file, site.line, feature.split(":", 2)[-1], site.source)
            for feature, site in possible_features(trace).items()
            if feature in trace.features
        ]
        for file, line, way in self._branches:
            lines.append((file, line, f"branch {way}", linecache.getline(file, line).strip()))
        return {"facts": self._facts, "lines": lines}


@functools.lru_cache(maxsize=8)
def _launcher_code(target: Target) -> list[CodeType]:
    functions = reach(target.kernel).functions
    return [code for function in functions for code in nested_code(function.__code__)]
