"""What a report says, in whichever format. It is read from the database alone."""

from __future__ import annotations

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fuzzkern.campaign.verification import GateResult, gate_result
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.statistics import Sample, Statistics
from fuzzkern.model.status import FAILING, Event
from fuzzkern.report.caveats import caveats
from fuzzkern.report.script import reproducer
from fuzzkern.store.connection import transaction
from fuzzkern.store.database import Database
from fuzzkern.store.tracking import Track, untracked
from fuzzkern.workers.settings import Limits

GROUPS = {
    "new": "New tonight",
    "back": "Back again",
    "fixed": "Fixed since",
    "failing": "Still failing",
    "ignored": "Ignored",
    "earlier": "Fixed earlier",
}
NEWS = ("new", "back", "fixed")
_RUNS = """
    SELECT run, started, ended, seconds, counts FROM run_targets JOIN runs ON id = run
    WHERE target = ? ORDER BY started
"""


@dataclass(frozen=True)
class Entry:
    finding: Finding
    group: str
    evidence: Mapping[str, Any]
    events: Sequence[Event]

    def script(self) -> str:
        """As `export` wrote it when the evidence was captured; empty without that."""
        if not (statements := self.evidence.get("statements")):
            return ""
        timeout = Limits.restored(self.finding.environment).timeout
        return reproducer(self.finding, statements, timeout)


@dataclass(frozen=True)
class Subject:
    """A target."""

    statistics: Statistics
    """Counts and time are those of the runs reported on: good nights must not hide a bad one."""
    runs: frozenset[int]
    started: str
    """When its latest run began."""
    ended: str | None
    coverage: Sequence[Sample]
    gates: Mapping[str, GateResult]

    def gaps(self) -> Iterator[str]:
        """What silence on this target does not cover. If it is not tested, that comes first."""
        name = self.statistics.target
        if not self.runs:
            yield f"{name}: NOT TESTED: it has not run since {self.started[:10]}"
            return
        yield from caveats(self.statistics)
        unexercised: dict[str, list[str]] = {}
        for gate, result in self.gates.items():
            if result.status == "not tested" and self.statistics.mostly_judged:
                unexercised.setdefault(result.detail, []).append(gate)
        for why, gates in unexercised.items():
            yield f"{name}: {', '.join(gates)} not tested: {why}"


@dataclass(frozen=True)
class Digest:
    workdir: Path
    since: str | None
    """Without it, each target's latest night."""
    entries: Sequence[Entry]
    """By group, and ranked within each."""
    subjects: Sequence[Subject]
    warnings: Sequence[str]
    """Those of the runs reported on: a harness that was skipped, a GPU that fell sick."""

    def group(self, name: str) -> list[Entry]:
        return [own for own in self.entries if own.group == name]

    def title(self, group: str) -> str:
        return "New" if self.since and group == "new" else GROUPS[group]

    def command(self, *words: str) -> str:
        return shlex.join(["fuzzkern", *words, "--workdir", str(self.workdir)])


def read(
    database: Database, workdir: Path, since: str | None, only: str | None, track: Track = untracked
) -> Digest:
    """`only` is a finding's id. A run may be writing meanwhile."""
    with transaction(database.connection, "DEFERRED"):
        findings = [database.finding(only)] if only is not None else database.findings(track=track)
        news, history = database.history.news(since), database.history
        entries = [
            Entry(f, news.get(f.id) or _rest(f), database.evidence(f.id), history.events(f.id))
            for f in track(findings, "reading histories")
        ]
        by_target = defaultdict(list)
        for finding in findings:
            by_target[finding.target].append(finding)
        starts = history.tonight()
        subjects = [
            _subject(database, own, since or starts[name], by_target[name])
            for name, own in ({} if only else database.statistics()).items()
        ]
        runs = sorted({run for own in subjects for run in own.runs}, reverse=True)
        warnings = dict.fromkeys(own for run in runs for own in history.warnings(run))
    entries.sort(key=lambda own: list(GROUPS).index(own.group))
    return Digest(workdir.absolute(), since, entries, subjects, list(warnings))


def _rest(finding: Finding) -> str:
    if finding.status in FAILING:
        return "failing"
    return "earlier" if finding.status == "fixed" else "ignored"


def _subject(database: Database, total: Statistics, start: str, findings: list[Finding]) -> Subject:
    runs = database.connection.execute(_RUNS, [total.target]).fetchall()
    # A run with no end was killed, unless it is the latest, which may be going on still.
    recent = [own for own in runs[:-1] if (own["ended"] or own["started"]) >= start]
    recent += [own for own in runs[-1:] if (own["ended"] or start) >= start]
    counts: Counter[str] = sum((Counter(json.loads(own["counts"])) for own in recent), Counter())
    statistics = replace(total, seconds=sum(own["seconds"] for own in recent), counts=counts)
    statistics.latest = total.latest if counts["cases"] or counts["stalled"] else None
    unmended = [own for own in findings if own.status in FAILING]
    unmended += [own for own in findings if own.status == "ignored"]
    gates = {gate: gate_result(gate, statistics, unmended) for gate in GATES}
    for gate in {own.gate for own in unmended} - {f.gate for f in unmended if f.status in FAILING}:
        gates[gate] = replace(gates[gate], status="waived", detail="its findings are ignored")
    return Subject(
        statistics,
        frozenset(own["run"] for own in recent),
        runs[-1]["started"],
        runs[-1]["ended"],
        database.history.coverage(total.target),
        gates,
    )
