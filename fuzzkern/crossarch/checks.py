"""RES-02 for architectures other than the device's own: `--arch` in a search and in a replay."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.crossarch.emulators import Emulator
from fuzzkern.fuzzer.state import SearchState
from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest, ExecResult, Executor
from fuzzkern.model.verdict import Verdict, Violation

_BACKLOG = 10_000
"""Cases of each kind that may wait for the compiler. Beyond that the oldest are dropped."""
_STALLED_SECONDS = 1.0

Answers = Sequence[dict[str, Any]]


def ask_all(emulators: Sequence[Emulator], target: str, clock: Clock, **fields: Any) -> Answers:
    """Has each emulator check a call, while the hang timer is stopped."""
    clock.enter(Phase.COMPILING)
    try:
        for emulator in emulators:
            emulator.start()
        return [emulator.ask("check", target, **fields) for emulator in emulators]
    finally:
        clock.enter(Phase.IDLE)


def gap_of(answers: Answers) -> str:
    """Why some emulator could not follow the call to its end; empty if all could."""
    return next((answer["gap"] for answer in answers if answer.get("gap")), "")


def violations_of(answers: Answers, here: Sequence[Violation] = ()) -> tuple[Violation, ...]:
    """The answers' violations, without those that the device itself has shown (`here`)."""
    found = {(v.gate, v.kind, v.site): v for v in here}
    raises = any(v.gate == "RUN-01" for v in here)
    for v in (Violation(**answer["violation"]) for answer in answers if "violation" in answer):
        if not (v.kind == "compile" and raises):
            found.setdefault((v.gate, v.kind, v.site), v)
    return tuple(v for v in found.values() if v not in here)


def combined(verdict: Verdict, answers: Answers, waive: Mapping[str, str]) -> Verdict:
    """Adds the answers to a replay's verdict. They decide RES-02 even if nothing can run here."""
    found = [v for v in violations_of(answers, verdict.violations) if not v.waiver(waive)]
    if found:
        return replace(verdict, outcome="judged", violations=(*found, *verdict.violations), note="")
    if verdict.violations:
        return verdict
    if gap := gap_of(answers):
        return replace(verdict, outcome="invalid", note=gap)
    if verdict.outcome != "rejected" and all(answer["launches"] for answer in answers):
        return replace(verdict, outcome="judged", note="")
    return verdict


@dataclass(frozen=True)
class _Waiting:
    case: str
    number: int
    violations: tuple[Violation, ...]
    """Those that it showed on the device."""


class CrossArchExecutor:
    """Wraps a search's executor, and has each case compiled for other architectures too.

    A timed search does not wait: a thread takes its cases to the emulators, new code first, and
    violations go straight to the reporter. A search of `--cases` must be reproducible, and waits.
    """

    def __init__(
        self,
        inner: Executor,
        emulators: Sequence[Emulator],
        target: Target,
        state: SearchState,
        clock: Clock,
        is_in_kernel: Callable[[], bool],
    ) -> None:
        self._inner, self._emulators, self._target = inner, emulators, target
        self._state, self._clock, self._is_in_kernel = state, clock, is_in_kernel
        self._usual, self._deferred, self._novel = (deque[_Waiting]((), _BACKLOG) for _ in range(3))
        self._answered: queue.SimpleQueue[tuple[_Waiting, Answers]] = queue.SimpleQueue()
        self._last_result, self.count = time.monotonic(), 0
        if not state.job["cases"]:
            threading.Thread(target=self._feed, daemon=True).start()

    def run(self, requests: Sequence[ExecRequest]) -> list[ExecResult]:
        results, state, name = self._inner.run(requests), self._state, self._target.name
        self._last_result, self.count = time.monotonic(), self._inner.count
        for number, (request, result) in enumerate(zip(requests, results, strict=True), 1):
            waiting = _Waiting(
                request.case.dumps(), state.cases + number, result.verdict.violations
            )
            state.reporter.count(["arch_asked"])
            if state.job["cases"]:
                answers = ask_all(self._emulators, name, self._clock, case=request.case.to_json())
                self._answered.put((waiting, answers))
            else:
                (self._novel if state.feedback.reached_new_code() else self._usual).append(waiting)
        while not self._answered.empty():
            self._report(*self._answered.get())
        return results

    def _report(self, asked: _Waiting, answers: Answers) -> None:
        reporter = self._state.reporter
        # A launcher that raises on the device too has been followed as far as it goes.
        if not (gap := gap_of(answers)) or any(v.gate == "RUN-01" for v in asked.violations):
            reporter.count(["arch_checked"])
        else:
            reporter.note("arch", gap[:500])
        found = violations_of(answers, asked.violations)
        if standing := tuple(v for v in found if not v.waiver(self._target.waive)):
            verdict = Verdict("judged", standing).to_json()
            reporter.send("suspect", at=asked.number, case=asked.case, verdict=verdict, novel=True)

    def _feed(self) -> None:
        """Feeds the emulators: half the time for new tiles and dtypes, half for alignments."""
        lead = 0.0
        for emulator in self._emulators:
            emulator.start()
        while True:
            first = self._novel or self._usual
            backlog = self._deferred if self._deferred and (lead > 0 or not first) else first
            # The supervisor takes a running compiler for the kernel's, and would excuse a hang.
            stalled = time.monotonic() - self._last_result > _STALLED_SECONDS
            if not backlog or (stalled and self._is_in_kernel()):
                time.sleep(0.01)
                continue
            waiting, thrifty, started = backlog.popleft(), backlog is first, time.monotonic()
            fields = {"case": Case.loads(waiting.case).to_json(), "thrifty": thrifty}
            answers = [each.ask("check", self._target.name, **fields) for each in self._emulators]
            if any(answer.get("deferred") for answer in answers):
                self._deferred.append(waiting)
            else:
                self._answered.put((waiting, answers))
            spent = time.monotonic() - started
            lead = lead + (spent if thrifty else -spent) if first and self._deferred else 0.0
