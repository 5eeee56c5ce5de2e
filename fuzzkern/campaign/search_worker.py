"""Supervises one search worker: sends its job, handles its messages, and explains its exit."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

from fuzzkern.campaign.compile_queue import ColdCase
from fuzzkern.campaign.target_fuzzer import TargetFuzzer, Turn
from fuzzkern.errors import InternalError, UsageError
from fuzzkern.fuzzer.lookahead import cases_run_together
from fuzzkern.fuzzer.variants import Batch
from fuzzkern.model.call_log import CallLog
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.screen_mode import ScreenMode
from fuzzkern.model.verdict import Verdict
from fuzzkern.runtime.channel import Message
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import Interrupted

_MOST_FALSE_STARTS = 10
"""Workers in a row that may exit before their first case."""


class SearchWorker:
    def __init__(self, fuzzer: TargetFuzzer, turn: Turn) -> None:
        self._fuzzer, self._turn = fuzzer, turn
        self._screen = ScreenMode.OFF
        self._call_log = CallLog(fuzzer.on_log_spoiled)
        self._worker = turn.target.zygote.worker(turn.target.source, fuzzer.limits, turn.log)

    def run(self, quota: float) -> bool:
        """Runs up to `quota` cases. Returns True if the worker's exit suggests a machine fault."""
        fuzzer, worker = self._fuzzer, self._worker
        on_a_gpu = self._turn.target.zygote.device != "cpu"
        with contextlib.closing(worker), fuzzer.profiler.held(on_a_gpu) as profile_after:
            job, uncounted = fuzzer.add_worker(worker, quota), Counter[str]()
            self._screen = job["screen"]
            try:
                return self._serve(job | {"profile_after": profile_after})
            except Interrupted:
                uncounted = fuzzer.incidents.interrupted(worker)
            except Death as death:
                self._drain()
                if not (uncounted := fuzzer.incidents.killed(death, worker, self._turn.is_over)):
                    if _was_in_a_batch(death):
                        fuzzer.note_crash()
                        self._run_singly(f"a batch ended its worker ({death})", death.case)
                        return False
                    uncounted = self._blame(death) + fuzzer.incidents.stalled(death)
                    return death.phase != Phase.KERNEL
                # `remove_worker` puts unfinished starting cases back by itself.
                past_starts = worker.status.counts["cases"] >= len(job["starts"])
                if death.phase != Phase.IDLE and death.case and past_starts:
                    fuzzer.run_again(death.case.decode())
            finally:
                self._drain()
                fuzzer.remove_worker(worker, quota, job["starts"], uncounted)
        return False

    def _serve(self, job: dict[str, Any]) -> bool:
        fuzzer, worker, turn = self._fuzzer, self._worker, self._turn

        def is_over() -> bool:
            return turn.is_over() or worker.is_worn or self._call_log.is_spoiled

        timeout = partial(fuzzer.timeout, worker, turn.target.zygote.device)
        worker.load(turn.is_over)
        turn.on_loaded()
        worker.send("search", **job)
        while (message := worker.receive(is_over, timeout))["kind"] != "done":
            if message["kind"] == "ask":
                compiled = [case.dumps() for case in turn.cold_cases.take_ready(fuzzer.name)]
                entries = fuzzer.corpus.entries(message["heard"])
                worker.send("news", corpus=entries, compiled=compiled)
            else:
                self._handle(message)
        if message["spoilt"]:
            fuzzer.note_crash()
        return message["spoilt"] == "outside the kernel"

    def _drain(self) -> None:
        for message in self._worker.drain():
            self._handle(message)

    def _handle(self, message: Message) -> None:
        fuzzer, turn = self._fuzzer, self._turn
        match message.pop("kind"):
            case "entry" if fuzzer.corpus.offer(message["case"], message["features"]):
                fuzzer.note_progress()
            case "redundant":
                fuzzer.corpus.note_redundant(message["case"])
            case "out_of_reach":
                fuzzer.rule_out(message["features"])
            case "kernels":
                fuzzer.add_kernels(message["feedback"], message["possible"])
            case "cold":
                executor, case = partial(fuzzer.executor, turn.target), Case.loads(message["case"])
                judged, failed = partial(fuzzer.add_cold_verdict, turn), fuzzer.caveats.add_error
                details = message["builds"], message["is_start"]
                cold = ColdCase(fuzzer.name, case, executor, judged, failed, *details)
                turn.cold_cases.offer(cold, message["key"])
            case "suspect":
                case, verdict = Case.loads(message["case"]), Verdict.from_json(message["verdict"])
                self._report(case, verdict, message["at"], message["novel"])
            case "screen":
                fuzzer.lower_screen(ScreenMode(message["mode"]), message["why"])
            case "profiling_ended":
                fuzzer.profiler.back_off()
            case "batch_crashed":
                self._run_singly(message["why"], message["batch"])
            case "calls":
                self._call_log.extend(message["lines"])
            case "declared":
                fuzzer.caveats.add(**message)
            case "surveyed":
                fuzzer.caveats.add(**message)
                fuzzer.caveats.is_surveyed = True
            case "note":
                fuzzer.notes.setdefault(message["outcome"], message["text"])
            case "learned" if len(message["history"]) >= len(fuzzer.learned.get("history", ())):
                fuzzer.learned = message

    def _run_singly(self, why: str, text: str | bytes) -> None:
        """Has the cases of the batch that a worker ended in run one at a time, with probes."""
        fuzzer, on_cpu = self._fuzzer, self._turn.target.zygote.device == "cpu"
        if text and (cases := cases_run_together(text)):
            fuzzer.runs_ahead = False
            for case in cases:
                fuzzer.run_again(case)
            return
        fuzzer.lower_screen(ScreenMode.OFF if on_cpu else self._screen.lowered(), why)
        if text and (batch := Batch.loads(text)):
            for variant in batch.draw(fuzzer.target.domain):
                fuzzer.run_again(batch.case(variant).dumps())

    def _blame(self, death: Death) -> Counter[str]:
        """Reports the case that the worker died in, and returns the counts for that case."""
        fuzzer, status = self._fuzzer, self._worker.status
        fuzzer.note_crash()
        if death.how == "failed":
            fuzzer.caveats.add_error(InternalError(death.detail, death.case.decode()))
            return Counter(["cases"])
        if death.phase == Phase.IDLE or not death.case:
            fuzzer.false_starts = 0 if status.counts["cases"] else fuzzer.false_starts + 1
            if fuzzer.false_starts >= _MOST_FALSE_STARTS:
                output = f"{death}\n{death.log[-1500:]}".strip()
                raise UsageError(f"{fuzzer.name}: workers end before their first case: {output}")
            return Counter()
        case, fuzzer.false_starts = Case.loads(death.case), 0
        verdict = death.verdict(case, fuzzer.target.domain)
        # Only a result that looks wrong takes enough time or memory to end a worker.
        if not verdict.violations and getattr(status, "is_comparing", False):
            verdict = replace(verdict, outcome="unsettled")
        fuzzer.has_hung |= any(violation.gate == "RUN-02" for violation in verdict.violations)
        if verdict.note:
            fuzzer.notes[verdict.outcome] = verdict.note
        # A remote worker's status has only counts, so the last few of its calls are lost.
        self._call_log.extend(getattr(status, "calls", ""))
        self._report(case, verdict, status.counts["cases"] + 1)
        return Counter(["cases", verdict.outcome])

    def _report(self, case: Case, verdict: Verdict, position: int, novel: bool = False) -> None:
        """Sends the case to triage. `position` counts this worker's cases only."""
        number = self._fuzzer.cases_run(excluding=self._worker) + position
        self._fuzzer.report(self._turn, case, verdict, number, self._call_log, novel)


def _was_in_a_batch(death: Death) -> bool:
    """Not for a failure of fuzzkern's own, which is reported like any other."""
    was_busy = death.how != "failed" and death.phase != Phase.IDLE
    return bool(
        was_busy and death.case and (Batch.loads(death.case) or cases_run_together(death.case))
    )
