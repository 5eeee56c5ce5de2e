"""Reads from the database all that a report shows, in whichever format."""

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
        """Returns the script that `export` would write, or "" if no evidence is stored."""
        if not (statements := self.evidence.get("statements")):
            return ""
        timeout = Limits.restored(self.finding.environment).timeout
        return reproducer(self.finding, statements, timeout)


@dataclass(frozen=True)
class TargetReport:
    """What the report shows of one target."""

    statistics: Statistics
    """Counts and time are those of the runs reported on: good nights must not hide a bad one."""
    runs: frozenset[int]
    started: str
    """When its latest run began."""
    ended: str | None
    coverage: Sequence[Sample]
    gates: Mapping[str, GateResult]

    def gaps(self) -> Iterator[str]:
        """Yields a line for each thing left untested. NOT TESTED lines come first."""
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
    """When news starts. None means at each target's latest run."""
    entries: Sequence[Entry]
    """By group, and ranked within each."""
    targets: Sequence[TargetReport]
    warnings: Sequence[str]
    """From the runs reported on, such as a skipped harness or a faulty GPU."""

    def group(self, name: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.group == name]

    def title(self, group: str) -> str:
        return "New" if self.since and group == "new" else GROUPS[group]

    def command(self, *words: str) -> str:
        return shlex.join(["fuzzkern", *words, "--workdir", str(self.workdir)])


def read(
    database: Database, workdir: Path, since: str | None, only: str | None, track: Track = untracked
) -> Digest:
    """Reads one snapshot, even while a run writes. `only` limits it to the finding of that id."""
    with transaction(database.connection, "DEFERRED"):
        findings = [database.finding(only)] if only is not None else database.findings(track=track)
        news, history = database.history.news(since), database.history
        entries = [
            Entry(f, news.get(f.id) or _old_group(f), database.evidence(f.id), history.events(f.id))
            for f in track(findings, "reading histories")
        ]
        by_target = defaultdict(list)
        for finding in findings:
            by_target[finding.target].append(finding)
        starts = history.tonight()
        targets = [
            _target_report(database, total, since or starts[name], by_target[name])
            for name, total in ({} if only else database.statistics()).items()
        ]
        runs = sorted({run for target in targets for run in target.runs}, reverse=True)
        warnings = dict.fromkeys(text for run in runs for text in history.warnings(run))
    entries.sort(key=lambda entry: list(GROUPS).index(entry.group))
    return Digest(workdir.absolute(), since, entries, targets, list(warnings))


def _old_group(finding: Finding) -> str:
    if finding.status in FAILING:
        return "failing"
    return "earlier" if finding.status == "fixed" else "ignored"


def _target_report(
    database: Database, total: Statistics, start: str, findings: list[Finding]
) -> TargetReport:
    runs = database.connection.execute(_RUNS, [total.target]).fetchall()
    # A run with no end was killed, unless it is the latest, which may be going on still.
    recent = [run for run in runs[:-1] if (run["ended"] or run["started"]) >= start]
    recent += [run for run in runs[-1:] if (run["ended"] or start) >= start]
    counts: Counter[str] = sum((Counter(json.loads(run["counts"])) for run in recent), Counter())
    statistics = replace(total, seconds=sum(run["seconds"] for run in recent), counts=counts)
    statistics.latest = total.latest if counts["cases"] or counts["stalled"] else None
    unfixed = [f for f in findings if f.status in FAILING]
    unfixed += [f for f in findings if f.status == "ignored"]
    gates = {gate: gate_result(gate, statistics, unfixed) for gate in GATES}
    for gate in {f.gate for f in unfixed} - {f.gate for f in unfixed if f.status in FAILING}:
        gates[gate] = replace(gates[gate], status="waived", detail="its findings are ignored")
    return TargetReport(
        statistics,
        frozenset(run["run"] for run in recent),
        runs[-1]["started"],
        runs[-1]["ended"],
        database.history.coverage(total.target),
        gates,
    )
