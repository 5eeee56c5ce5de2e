"""The executor that runs cases one after another, in the calling process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fuzzkern.executors.examine import Hooks, examine, examine_case
from fuzzkern.executors.first_runs import FirstRuns
from fuzzkern.executors.inspection import Inspection
from fuzzkern.harness.target import Target
from fuzzkern.model.clock import Clock
from fuzzkern.model.executor import ExecOptions, ExecRequest, ExecResult, When
from fuzzkern.model.trace import NeedsCompile, Trace
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.failures import REFUSED_WRITE


@dataclass
class InProcessExecutor:
    """An `Executor`. A kernel that crashes or hangs takes the process with it."""

    target: Target
    device: str
    clock: Clock = field(default_factory=Clock)
    is_new: Callable[[], bool] = lambda: True
    """Whether the running case has reached a new feature. It decides `When.IF_NEW`."""
    on_trace: Callable[[Trace], None] = lambda trace: None
    """Gets the trace of each case's first run, before `is_new` is asked."""
    on_observation: Callable[[Observation], None] = lambda seen: None
    """Gets the tensors that the gates get."""
    count: int = 0
    first_runs: FirstRuns | None = None
    """Where the first run of a case may be waiting."""

    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]:
        return [self._run(request) for request in requests]

    def run_call(self, call: Call, after_history: bool) -> Verdict:
        """Judges tensors that no case describes. Raises Unrunnable if that cannot be done here."""
        options = ExecOptions(repeats=When.NEVER if after_history else When.ALWAYS)
        hooks = Hooks(self.clock, self._is_due, self.on_trace, self.on_observation)
        return examine(self.target, call, options, hooks)

    def _run(self, request: ExecRequest) -> ExecResult:
        if request.fresh_process or request.arch or request.contract:
            raise ValueError("fresh_process, arch and contract need an executor with a worker")
        self.count += 1
        if request.case.history:  # A repeat would be one more call in the history.
            request = replace(request, repeats=When.NEVER)
        traces: list[Trace] = []

        def on_trace(trace: Trace) -> None:
            traces.append(trace)
            self.on_trace(trace)

        inspection = Inspection(self.target, request, self.on_observation)
        hooks = Hooks(self.clock, self._is_due, on_trace, inspection.observe)
        started = self.first_runs.take(request.case) if self.first_runs else None
        started = None if request.profiled else started  # The profiler sees the probed run.
        try:
            with inspection.running():
                verdict = examine_case(self.target, self.device, request, hooks, started)
        except NeedsCompile as cold:
            put_off = Verdict("invalid", note=str(cold))
            return ExecResult(put_off, needs_compile=cold.key, builds=cold.builds)
        starved = verdict.note.startswith(("out of memory", REFUSED_WRITE))
        trace = traces[0] if traces else Trace()
        features, launches = frozenset(trace.features), tuple(trace.launched)
        fields = inspection.fields(trace)
        return ExecResult(
            verdict, features, launches, starved=starved, used_tf32=trace.used_tf32, **fields
        )

    def _is_due(self, when: When) -> bool:
        return self.is_new() if when is When.IF_NEW else when is When.ALWAYS
