"""RES-02 for architectures other than the device's own: `--arch` in a search and in a replay."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.crossarch.emulators import Emulator
from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.workers.search.loop import Search

_BACKLOG = 10_000
"""Cases of each kind that may wait for the compiler. Beyond that the oldest are dropped."""
_STALLED_SECONDS = 1.0

Answers = Sequence[dict[str, Any]]


def ask_all(emulators: Sequence[Emulator], target: str, clock: Clock, **fields: Any) -> Answers:
    """Off the hang clock."""
    clock.enter(Phase.COMPILING)
    try:
        for emulator in emulators:
            emulator.start()
        return [emulator.ask("check", target, **fields) for emulator in emulators]
    finally:
        clock.enter(Phase.IDLE)


def gap_of(answers: Answers) -> str:
    return next((answer["gap"] for answer in answers if answer.get("gap")), "")


def violations_of(answers: Answers, here: Sequence[Violation] = ()) -> tuple[Violation, ...]:
    """Without those that the run on the device itself has shown."""
    found = {(own.gate, own.kind, own.site): own for own in here}
    raises = any(own.gate == "RUN-01" for own in here)
    for own in (Violation(**answer["violation"]) for answer in answers if "violation" in answer):
        if not (own.kind == "compile" and raises):
            found.setdefault((own.gate, own.kind, own.site), own)
    return tuple(own for own in found.values() if own not in here)


def combined(verdict: Verdict, answers: Answers, waive: Mapping[str, str]) -> Verdict:
    """For a replay that is about RES-02, which the answers decide even where nothing can run."""
    found = [own for own in violations_of(answers, verdict.violations) if not own.waiver(waive)]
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


class SearchElsewhere(Search):
    """A timed search does not wait: a thread takes its cases to the emulators, new code first.

    One of so many cases has to repeat, so it waits for each.
    """

    def __init__(self, emulators: Sequence[Emulator], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._emulators = emulators
        self._unseen: deque[_Waiting] = deque(maxlen=_BACKLOG)
        self._put_off: deque[_Waiting] = deque(maxlen=_BACKLOG)
        self._novel: deque[_Waiting] = deque(maxlen=_BACKLOG)
        self._answered: queue.SimpleQueue[tuple[_Waiting, Answers]] = queue.SimpleQueue()
        self._moved = time.monotonic()
        if not self._job["cases"]:
            threading.Thread(target=self._feed, daemon=True).start()

    def _examine(self, case: Case) -> Verdict | None:
        verdict = super()._examine(case)
        self._moved = time.monotonic()
        if not misfit(case, self._target.domain):
            own = _Waiting(case.dumps(), self._cases + 1, verdict.violations if verdict else ())
            self._board.count(["arch_asked"])
            if self._job["cases"]:
                name, fields = self._target.name, case.to_json()
                self._answered.put((own, ask_all(self._emulators, name, self._board, case=fields)))
            else:
                (self._novel if self._feedback.reached_new_code() else self._unseen).append(own)
        while not self._answered.empty():
            self._report(*self._answered.get())
        return verdict

    def _report(self, own: _Waiting, answers: Answers) -> None:
        # A launcher that raises on the device too has been followed as far as it goes.
        if not (gap := gap_of(answers)) or any(v.gate == "RUN-01" for v in own.violations):
            self._board.count(["arch_checked"])
        elif "arch" not in self._noted:
            self._noted.add("arch")
            self._channel.send("note", outcome="arch", text=gap[:500])
        found = violations_of(answers, own.violations)
        if standing := tuple(v for v in found if not v.waiver(self._target.waive)):
            verdict = Verdict("judged", standing).to_json()
            self._channel.send("suspect", at=own.number, case=own.case, verdict=verdict, novel=True)

    def _feed(self) -> None:
        """New tile sizes and dtypes get half of the time, and variants of alignment the rest."""
        lead = 0.0
        for emulator in self._emulators:
            emulator.start()
        while True:
            first = self._novel or self._unseen
            line = self._put_off if self._put_off and (lead > 0 or not first) else first
            # The supervisor takes a running compiler for the kernel's, and would excuse a hang.
            stalled = time.monotonic() - self._moved > _STALLED_SECONDS
            if not line or (stalled and self._board.phase == Phase.KERNEL):
                time.sleep(0.01)
                continue
            own, thrifty, started = line.popleft(), line is first, time.monotonic()
            fields = {"case": Case.loads(own.case).to_json(), "thrifty": thrifty}
            answers = [each.ask("check", self._target.name, **fields) for each in self._emulators]
            if any(answer.get("deferred") for answer in answers):
                self._put_off.append(own)
            else:
                self._answered.put((own, answers))
            spent = time.monotonic() - started
            lead = lead + (spent if thrifty else -spent) if first and self._put_off else 0.0
