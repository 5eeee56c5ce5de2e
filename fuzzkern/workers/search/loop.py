"""The fuzzing loop."""

from __future__ import annotations

import os
import random
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from fuzzkern.errors import HarnessError
from fuzzkern.executors import remarks
from fuzzkern.executors.examine import Options, examine_case
from fuzzkern.fuzzer import declared, mutate
from fuzzkern.fuzzer.battery import carry_sweep
from fuzzkern.fuzzer.cost_model import CostModel
from fuzzkern.fuzzer.frontier import Entry, Frontier
from fuzzkern.fuzzer.nominal import completed, misfit, nominal_case
from fuzzkern.harness.target import Target
from fuzzkern.model.case import MAX_CASE_BYTES, Case
from fuzzkern.model.statistics import REMARK
from fuzzkern.model.trace import NeedsCompile, Trace
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.exercised import tally
from fuzzkern.runtime.failures import REFUSED_WRITE
from fuzzkern.runtime.reach import Reach, reach
from fuzzkern.workers.call_recorder import CallRecorder
from fuzzkern.workers.channel import Channel, Message
from fuzzkern.workers.search.engines import DefaultEngine
from fuzzkern.workers.search.feedback import Feedback
from fuzzkern.workers.shared_status import SharedStatus

_SOURCES = {"fresh": 4.0, "frontier": 3.0, "libfuzzer": 2.0}
"""Mutation alone never finds a bug that no branch leads to. libFuzzer spreads its mutations and
crossovers over the whole corpus, and the frontier takes single steps from its rarest entries."""
_MOST_FRONTIER_BONUS = 10
"""Added to the frontier's weight while it has something that is new, and that only it reaches."""
_FAR_COST_ON_A_GPU = 1e5
"""A GPU has to allocate and poison all that a stride past 2^31 spans."""
_NEWS_EVERY_SECONDS = 0.25
_RETRY_EVERY_SECONDS = 0.5
"""For the starting cases that are waiting for their kernels to be compiled."""
_FIRST_SWEEP = 64
"""From this case on, at each doubling, whatever is declared and has not been drawn gets a case."""
_NO_GRADIENT = "the reference gave none: its outputs are detached, or do not depend on that input"
_TOOK_A_FALLBACK = (
    "none was launched, so the launcher seems to take a path for CPUs;"
    " use a GPU, or set FUZZKERN_CPU_DISGUISE=1"
)
_STARVED_CASES = 20
"""So many in a row that run out of memory or disk: something leaks it, or is using it up."""


class Search:
    def __init__(
        self, target: Target, device: str, channel: Channel, board: SharedStatus, job: Message
    ) -> None:
        self._target, self._device, self._channel, self._board = target, device, channel, board
        self._job, self._guided = job, job["guided"]
        own = reach(target.kernel) if self._guided else Reach()
        self._rng = random.Random(job["seed"])
        self._at = mutate.Context(target.domain, self._rng, own.integers, own.reals)
        self._at.output_shapes = job["learned"].get("output_shapes", self._at.output_shapes)
        self._at.config_count = job["learned"].get("config_count", 1)
        far_cost = 0 if device == "cpu" else _FAR_COST_ON_A_GPU
        self._pace = CostModel(target.domain, job["learned"].get("history", ()), far_cost)
        self._libfuzzer = DefaultEngine(own.functions)
        self._feedback = Feedback(self._libfuzzer, channel)
        self._frontier, self._is_fresh = Frontier(), False
        self._stepped_from: tuple[Entry, Case] | None = None
        self._drawn = b"", nominal_case(target.domain)
        self._restored: dict[bytes, list[str]] = {}
        self._queued: deque[bytes] = deque()
        self._adopt(job["corpus"])
        self._queued += (text.encode() for text in job["starts"])
        self._starts = set(self._queued) - self._restored.keys()
        self._waiting: deque[bytes] = deque()
        self._running, self._retried, self._starved = b"", 0.0, 0
        self._heard, self._asked = len(job["corpus"]), time.monotonic()
        self._noted: set[str] = set()
        self._cases = 0
        self._recorder = CallRecorder(target, channel, board)
        self._pace.takes_long_shots = job["may_cut_calls"]
        self._checklist = declared.Checklist(target.domain, job["exercised"])
        if job["survey"]:
            self._survey(own if self._guided else reach(target.kernel))

    def run(self) -> None:
        self._libfuzzer.run(
            self._job["seed"], MAX_CASE_BYTES, self._fatal(self._test), self._fatal(self._next)
        )

    def _survey(self, code: Reach) -> None:
        """Tells what cannot be exercised, and what no case has exercised yet."""
        missed, prevented = {}, declared.out_of_reach(self._target.domain)
        if code.names_triton_kernels and self._device == "cpu" and code.asks_for_cuda:
            prevented[declared.TRITON_KERNELS] = _TOOK_A_FALLBACK
        elif code.names_triton_kernels:
            missed[declared.TRITON_KERNELS] = "none was launched"
        self._channel.send("surveyed", missed=missed, prevented=prevented)

    def _next(self, parent: bytes, other: bytes | None) -> bytes:
        if self._job["shared"] and time.monotonic() - self._asked > _NEWS_EVERY_SECONDS:
            self._catch_up()
        self._is_fresh, self._stepped_from = False, None
        if self._queued:
            return self._queued.popleft()
        if self._waiting and time.monotonic() - self._retried > _RETRY_EVERY_SECONDS:
            self._retried = time.monotonic()
            return self._waiting.popleft()
        weights = dict(_SOURCES)
        weights["frontier"] += _MOST_FRONTIER_BONUS * self._frontier.promise
        source = self._rng.choices(list(weights), list(weights.values()))[0]
        draw = self._mutator(source, parent, other) if self._guided else None
        self._is_fresh = draw is None
        case = self._pace.choose(draw or partial(mutate.fresh, self._at), self._rng)
        self._drawn = case.dumps().encode(), case
        return self._drawn[0]

    def _catch_up(self) -> None:
        """Takes in what other workers have reached."""
        self._channel.send("ask", heard=self._heard)
        news = self._channel.receive()["corpus"]
        self._heard, self._asked = self._heard + len(news), time.monotonic()
        self._adopt(news)

    def _adopt(self, corpus: Mapping[str, list[str]]) -> None:
        """Entries join with the features that they are known to have, and are not run again."""
        for text, features in corpus.items():
            if self._feedback.note(features):
                self._restored[text.encode()] = features
                self._frontier.add(Case.loads(text), features)
                self._queued.append(text.encode())

    def _mutator(
        self, source: str, parent: bytes, other: bytes | None
    ) -> Callable[[], Case] | None:
        if source == "frontier" and (entry := self._frontier.pick(self._rng)):
            self._stepped_from = entry, (start := entry.parent(self._rng))
            return partial(entry.step, start, partial(mutate.step, at=self._at), self._rng)
        if source == "libfuzzer" and (first := self._parent(parent)):
            if second := self._parent(other):
                return partial(mutate.crossover, first, second, self._at)
            return partial(mutate.mutate, first, self._at)
        return None

    def _test(self, data: bytes) -> None:
        if data in self._restored or not data.startswith(b"{"):
            self._libfuzzer.report(self._restored.pop(data, ()))
            return
        case, self._running = self._decode(data), data
        text = data.decode() if data == self._drawn[0] else case.dumps()
        self._board.post(text.encode())
        verdict = self._examine(case)
        features, new = self._feedback.finish(verdict)
        self._frontier.observe(features, self._is_fresh)
        if self._stepped_from and features:
            entry, start = self._stepped_from
            entry.learn(start, case, features)
        if self._guided and any(feature.endswith((":trips:2", ":trips:many")) for feature in new):
            self._queued += (own.dumps().encode() for own in carry_sweep(case, self._target.domain))
        if new:
            self._frontier.add(case, features)
            self._channel.send("entry", case=case.dumps(), features=sorted(features))
        if verdict is None:
            self._log_calls(text, finished=False)
            return
        self._cases += 1
        if verdict.violations:
            self._recorder.flush()
            said = {"case": case.dumps(), "verdict": verdict.to_json(), "novel": bool(new)}
            self._channel.send("suspect", at=self._cases, **said)
        elif data in self._starts and verdict.outcome == "judged" and not new:
            self._channel.send("redundant", case=data.decode())
        self._learn(case, verdict)
        self._board.count(tally(case, self._target.domain, verdict))
        strayed = any(violation.gate == "MEM-01" for violation in verdict.violations)
        self._log_calls(text, finished=verdict.outcome != "invalid" and not strayed)
        short = verdict.note.startswith(("out of memory", REFUSED_WRITE)) or any(
            v.kind == "memory" for v in verdict.violations
        )
        self._starved = self._starved + 1 if short else 0
        if verdict.device_lost and verdict.violations:
            self._end("done", spoilt="in the kernel")
        if verdict.device_lost or self._starved == _STARVED_CASES:
            self._end("done", spoilt="outside the kernel")
        if self._cases == self._job["cases"]:
            self._end("done", spoilt="")

    def _log_calls(self, case: str, finished: bool) -> None:
        if self._recorder.record(case, finished) and not self._job["may_cut_calls"]:
            self._end("done", spoilt="")

    def _examine(self, case: Case) -> Verdict | None:
        """None for what does not count as a case: one handed on, or a long shot that missed."""
        if reason := misfit(case, self._target.domain):
            return Verdict("invalid", note=f"a stored case no longer fits: {reason}")
        sampled = self._rng.random() < self._job["repeat_share"] or self._cases < 4
        is_new, is_thorough = self._feedback.reached_new_code, self._job["repeat_share"] >= 1
        options = Options(
            repeat=lambda _: sampled or is_new(),
            final=False,
            lenient=lambda: not (is_thorough or self._pace.can_afford_witnesses or is_new()),
            allowance=self._pace.allowance(case),
            clock=self._board,
            may_compile=self._job["may_compile"],
            remarks=remarks.MINTS_NAN not in self._noted,
            profiled=self._feedback.should_profile(self._cases),
            inspect=self._inspect,
        )
        started = time.monotonic()
        try:
            verdict = examine_case(self._recorder.target, case, self._device, options)
        except NeedsCompile as cold:
            self._channel.send("cold", case=case.dumps(), key=cold.key)
            self._waiting += {self._running} & self._starts
            self._board.add_compiler_wait(time.monotonic() - started)
            return None
        abandoned = verdict.outcome == "invalid" and verdict.cost > 0
        missed = abandoned and self._pace.is_long_shot(case)
        if verdict.cost:
            self._pace.record(case, verdict.cost, not abandoned, verdict.witness_cost)
        return None if missed else verdict

    def _inspect(self, trace: Trace) -> None:
        self._feedback.inspect(trace)
        self._board.add_compiler_wait(trace.compile_seconds)

    def _learn(self, case: Case, verdict: Verdict) -> None:
        if verdict.output_shapes and all(all(shape) for shape in verdict.output_shapes):
            self._at.output_shapes = verdict.output_shapes
        self._at.config_count = max(self._at.config_count, verdict.config_count)
        if verdict.outcome != "judged" and verdict.outcome not in self._noted:
            self._noted.add(verdict.outcome)
            self._channel.send("note", outcome=verdict.outcome, text=verdict.note[:500])
        if verdict.remark and verdict.remark not in self._noted:
            self._noted.add(verdict.remark)
            self._channel.send("note", outcome=REMARK + verdict.remark, text=case.dumps())
        if self._checklist.left and not misfit(case, self._target.domain):
            self._check_off(case, verdict)
        if self._cases.bit_count() == 1:  # For the worker that follows this one.
            self._channel.send(
                "learned",
                history=list(self._pace.history),
                output_shapes=self._at.output_shapes,
                config_count=self._at.config_count,
            )

    def _check_off(self, case: Case, verdict: Verdict) -> None:
        """Tells what the case exercised or failed to, and queues cases for what is left."""
        checklist, is_judged = self._checklist, verdict.outcome == "judged"
        if is_judged and (done := checklist.tick(case, verdict.gradients)):
            self._channel.send("declared", exercised=sorted(done))
        was_costly = verdict.outcome == "invalid" and verdict.cost > 0
        why = _NO_GRADIENT if is_judged else f"{verdict.outcome}: {verdict.note[:300]}"
        if was_costly:
            if missed := checklist.left & declared.used_by(case, self._target.domain, ()):
                self._channel.send("declared", missed=dict.fromkeys(missed, why))
        elif not verdict.violations and (missed := checklist.miss(case)):
            prevented = dict.fromkeys(filter(checklist.is_prevented, missed), why)
            self._channel.send("declared", missed=dict.fromkeys(missed, why), prevented=prevented)
        is_due = self._cases >= _FIRST_SWEEP and self._cases.bit_count() == 1
        self._queued += (plain.dumps().encode() for plain in checklist.plain_cases(is_due))

    def _parent(self, data: bytes | None) -> Case | None:
        if not data or not data.startswith(b"{"):
            return None
        case = self._decode(data)
        return None if misfit(case, self._target.domain) else case

    def _decode(self, data: bytes) -> Case:
        if data == self._drawn[0]:
            return self._drawn[1]
        return completed(Case.loads(data), self._target.domain)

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
