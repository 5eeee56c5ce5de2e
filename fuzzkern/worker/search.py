"""The fuzzing loop."""

from __future__ import annotations

import os
import random
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from fuzzkern.cases import mutate
from fuzzkern.cases.case import Case
from fuzzkern.cases.nominal import completed, misfit
from fuzzkern.cases.pace import Pace
from fuzzkern.errors import HarnessError
from fuzzkern.execution.kernel import Run
from fuzzkern.oracle.examine import Options, examine_case
from fuzzkern.oracle.exercised import exercised_gates
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.spec.target import Target
from fuzzkern.worker.board import MAX_CASE_BYTES, Board
from fuzzkern.worker.channel import Channel, Message
from fuzzkern.worker.libfuzzer import LibFuzzer
from fuzzkern.worker.reach import Reach, reach

_FRESH_SHARE = 0.5
"""Mutation alone never finds a bug that no branch leads to."""
_CROSSOVER_SHARE = 0.3
"""Of the half of all turns that libFuzzer gives to crossover."""
_ALWAYS = "any case"
"""libFuzzer needs one feature to start from, even for a kernel that shows none."""


class Search:
    def __init__(
        self, target: Target, device: str, channel: Channel, board: Board, job: Message
    ) -> None:
        self._target, self._device, self._channel, self._board = target, device, channel, board
        self._job, self._guided = job, job["guided"]
        own = reach(target.kernel) if self._guided else Reach()
        self._rng = random.Random(job["seed"])
        self._at = mutate.Context(target.domain, self._rng, own.integers, own.reals)
        self._at.output_shapes = job["learned"].get("output_shapes", self._at.output_shapes)
        # A GPU has to allocate and poison all that a far stride spans.
        self._at.far_weight = 1.0 if device == "cpu" else 0.1
        self._at.config_count = job["learned"].get("config_count", 1)
        self._pace = Pace(target.domain, job["learned"].get("history", ()))
        self._libfuzzer = LibFuzzer(own.functions)
        self._restored = {text.encode(): features for text, features in job["corpus"].items()}
        self._seen = {feature for features in self._restored.values() for feature in features}
        self._queued = deque([*self._restored, *(text.encode() for text in job["starts"])])
        self._noted: set[str] = set()
        self._cases = 0

    def run(self) -> None:
        self._libfuzzer.run(
            self._job["seed"], MAX_CASE_BYTES, self._fatal(self._test), self._fatal(self._next)
        )

    def _next(self, parent: bytes, other: bytes | None) -> bytes:
        if self._queued:
            return self._queued.popleft()
        first, second, at = self._parent(parent), self._parent(other), self._at
        if not self._guided or first is None or self._rng.random() < _FRESH_SHARE:
            case = self._pace.choose(lambda: mutate.fresh(at), self._rng)
        elif second is not None and self._rng.random() < _CROSSOVER_SHARE:
            case = self._pace.choose(lambda: mutate.crossover(first, second, at), self._rng)
        else:
            case = self._pace.choose(lambda: mutate.mutate(first, at), self._rng)
        return case.dumps().encode()

    def _test(self, data: bytes) -> None:
        if data in self._restored or not data.startswith(b"{"):
            self._libfuzzer.report([_ALWAYS, *self._restored.pop(data, ())])
            return
        case = completed(Case.loads(data), self._target.domain)
        self._board.post(case.dumps().encode())
        verdict = self._examine(case)
        features = {*verdict.features, *self._libfuzzer.branches()} if self._guided else set()
        novel = verdict.outcome != "invalid" and not features <= self._seen
        self._libfuzzer.report([_ALWAYS, *(features if novel else features & self._seen)])
        self._cases += 1
        if novel:
            self._seen |= features
            self._channel.send("entry", case=case.dumps(), features=sorted(features))
        if verdict.violations:
            self._channel.send(
                "suspect", case=case.dumps(), verdict=verdict.to_json(), at=self._cases, novel=novel
            )
        self._learn(case, verdict)
        self._board.count(["cases", verdict.outcome, *["waived"] * bool(verdict.waived)])
        self._board.count(exercised_gates(case, self._target.domain, verdict))
        if verdict.device_lost or self._cases == self._job["cases"]:
            self._end("done")

    def _examine(self, case: Case) -> Verdict:
        if reason := misfit(case, self._target.domain):
            return Verdict("invalid", note=f"a stored case no longer fits: {reason}")
        sampled = self._rng.random() < self._job["repeat_share"]

        def repeat(run: Run) -> bool:
            reached = run.trace.features | self._libfuzzer.branches()
            return sampled or self._cases < 4 or (self._guided and not reached <= self._seen)

        options = Options(
            repeat, final=False, allowance=self._pace.allowance(case), clock=self._board
        )
        return examine_case(self._target, case, self._device, options)

    def _learn(self, case: Case, verdict: Verdict) -> None:
        if verdict.cost:
            self._pace.record(case, verdict.cost, finished=verdict.outcome != "invalid")
        if verdict.output_shapes and all(all(shape) for shape in verdict.output_shapes):
            self._at.output_shapes = verdict.output_shapes
        self._at.config_count = max(self._at.config_count, verdict.config_count)
        if verdict.outcome != "judged" and verdict.outcome not in self._noted:
            self._noted.add(verdict.outcome)
            self._channel.send("note", outcome=verdict.outcome, text=verdict.note[:500])
        if self._cases.bit_count() == 1:  # For the worker that follows this one.
            self._channel.send(
                "learned",
                history=list(self._pace.history),
                output_shapes=self._at.output_shapes,
                config_count=self._at.config_count,
            )

    def _parent(self, data: bytes | None) -> Case | None:
        if not data or not data.startswith(b"{"):
            return None
        case = completed(Case.loads(data), self._target.domain)
        return None if misfit(case, self._target.domain) else case

    def _fatal(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        """An exception must not reach libFuzzer, which would hang or write a crash file."""

        def guarded(*args: Any) -> Any:
            try:
                return callback(*args)
            except HarnessError as error:
                self._end("broken", message=str(error))
            except BaseException:
                traceback.print_exc()
                self._end("failed", message=traceback.format_exc(limit=-3))

        return guarded

    def _end(self, kind: str, **fields: Any) -> NoReturn:
        try:
            self._channel.send(kind, **fields)
        finally:
            os._exit(0)
