"""Copies one workdir's contents into another. It is idempotent, and only reads the source."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import Counter
from dataclasses import replace

from fuzzkern.model.finding import RATING, Finding
from fuzzkern.model.gates import WRONG_RESULT
from fuzzkern.model.severity import Severity
from fuzzkern.model.status import HIDDEN, Event, outcome
from fuzzkern.store import rows
from fuzzkern.store.connection import transaction
from fuzzkern.store.database import Database
from fuzzkern.store.tracking import Track, untracked
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage import identity


def merge(
    source: Workdir, into: Workdir, track: Track = untracked
) -> tuple[Counter[str], list[str]]:
    """The caller holds the lock of `into`. Returns what was added, and what had to be skipped."""
    added: Counter[str] = Counter()
    with (
        contextlib.closing(source.database()) as theirs,
        contextlib.closing(into.database(create=True)) as ours,
        transaction(theirs.connection, "DEFERRED"),  # One snapshot, even if a run is writing.
        ours.transaction(),
    ):
        added["runs"] = _merge_runs(theirs, ours)
        added += _FindingMerger(theirs, ours, track).merge()
        targets = [*theirs.statistics(), *(target for target, _ in theirs.tally())]
    complaints = []
    for target in track(list(dict.fromkeys(targets)), "merging corpora"):
        cases, skipped = source.corpus(target)
        added["corpus entries"] += sum(into.add_to_corpus(target, case.dumps()) for case in cases)
        complaints += skipped
    return added, complaints


def _merge_runs(theirs: Database, ours: Database) -> int:
    """Copies runs, updates those that were unfinished, and returns how many are new."""
    known = {row["uid"]: row["id"] for row in ours.connection.execute("SELECT id, uid FROM runs")}
    before = len(known)
    for run in map(dict, theirs.connection.execute("SELECT * FROM runs ORDER BY started")):
        number = run.pop("id")
        if run["uid"] not in known:
            known[run["uid"]] = ours.put("runs", run)
        run_id = known[run["uid"]]
        ours.history.add_warnings(run_id, theirs.history.warnings(number))
        statement = "UPDATE runs SET ended = ? WHERE id = ? AND ended IS NULL"
        ours.connection.execute(statement, [run["ended"], run_id])
        for row in theirs.connection.execute("SELECT * FROM run_targets WHERE run = ?", [number]):
            query = "SELECT 1 FROM run_targets WHERE run = ? AND target = ? AND seconds >= ?"
            values = [run_id, row["target"], row["seconds"]]
            if not ours.connection.execute(query, values).fetchone():
                ours.put("run_targets", {**row, "run": run_id})
            for sample in theirs.history.coverage(row["target"], number):
                ours.history.add_sample(row["target"], sample._replace(run=run_id))
    return len(known) - before


class _FindingMerger:
    """Merges findings. A bug that both know keeps our id, and theirs becomes its duplicate."""

    def __init__(self, theirs: Database, ours: Database, track: Track) -> None:
        self._theirs, self._ours, self._track = theirs, ours, track
        self._by_id = {known.id: known for known in ours.findings(hidden=True, track=track)}
        self._changed: dict[str, Finding] = {}
        self._evidenced = set(ours.evidenced())
        self._evidence_from: dict[str, str] = {}
        """For each finding of ours that gains evidence, the id under which they have it."""
        self._their_evidenced = set(theirs.evidenced())
        self._by_family: dict[tuple[str, str], list[str]] = {}
        for known in self._by_id.values():
            if known.status not in HIDDEN:
                self._by_family.setdefault((known.target, known.family), []).append(known.id)

    def merge(self) -> Counter[str]:
        added: Counter[str] = Counter()
        theirs = self._theirs.findings(hidden=True, track=self._track)
        echoes: Counter[str | None] = Counter()  # Hits that they had from us, by an earlier merge.
        for finding in theirs:
            known = self._by_id.get(finding.id)
            if finding.merged_into and known and not known.merged_into:
                echoes[finding.merged_into] += finding.hits
        for finding in self._track(theirs, "merging findings"):
            name = self._free_id(finding.id, finding.target)
            parent = finding.merged_into and self._free_id(finding.merged_into, finding.target)
            hits = finding.hits - echoes[finding.id]
            renamed = replace(finding, id=name, merged_into=parent, hits=hits)
            if renamed.id not in self._by_id and finding.status not in HIDDEN:
                original = self._same_bug(renamed)
                added["findings known under another id" if original else "findings"] += 1
                if original:  # Its hits are handed on below.
                    self._put(replace(renamed, status="duplicate", merged_into=original.id, hits=0))
            self._absorb(renamed, finding.id)
        self._store()
        return added

    def _store(self) -> None:
        changed = self._track(list(self._changed.values()), "storing findings")
        self._ours.put_all("findings", map(rows.to_row, changed))
        copied = self._track(list(self._evidence_from.items()), "copying evidence")
        evidence = (
            {"finding": ours, "data": json.dumps(self._theirs.evidence(theirs))}
            for ours, theirs in copied
        )
        self._ours.put_all("evidence", evidence)

    def _free_id(self, name: str, target: str) -> str:
        """Returns the id to store it under, which is rehashed if another target has that id."""
        while name in self._by_id and self._by_id[name].target != target:
            name = hashlib.sha256(f"{name} {target}".encode()).hexdigest()[:8]
        return name

    def _same_bug(self, finding: Finding) -> Finding | None:
        """Returns the finding that we already had for the same bug, if any."""
        for name in self._by_family.get((finding.target, finding.family), ()):
            known = self._by_id[name]
            comparable = known.minimised and finding.minimised
            if known.severity != finding.severity and (
                Severity.MINOR in (known.severity, finding.severity) or known.status == "ignored"
            ):
                continue  # A minor or an ignored finding must not hide a worse one.
            if (comparable or known.family != WRONG_RESULT) and identity.same_bug(
                known, finding.cause, finding.case, finding.violation
            ):
                return known
        return None

    def _absorb(self, finding: Finding, their_id: str) -> None:
        same = self._by_id.get(finding.id)
        if finding.merged_into:  # Their kept finding carries its hits and its history.
            if same is None:
                self._put(finding)
            return
        kept = same or finding
        while kept.merged_into:
            kept = self._by_id[kept.merged_into]
        further_hits = max(finding.hits - (same or finding).hits, 0)
        if same and same is not kept:
            self._put(replace(same, hits=same.hits + further_hits))
        elif finding.minimised and not kept.minimised:
            kept = replace(
                finding, hits=kept.hits, first_seen=kept.first_seen, last_seen=kept.last_seen
            )
        if finding.severity and finding.severity > (kept.severity or Severity.MINOR):
            kept = replace(kept, **{name: getattr(finding, name) for name in RATING})
        for event in self._theirs.history.events(their_id):
            if event.status != "duplicate":
                self._ours.history.add(replace(event, finding=kept.id))
        is_wanted = kept.id not in self._evidenced and their_id in self._their_evidenced
        if is_wanted and kept.case == finding.case:
            self._evidence_from.setdefault(kept.id, their_id)
        first = min(kept.first_seen, finding.first_seen)
        last = max(kept.last_seen, finding.last_seen)
        kept = replace(kept, hits=kept.hits + further_hits, first_seen=first, last_seen=last)
        self._put(self._with_merged_status(kept))

    def _with_merged_status(self, finding: Finding) -> Finding:
        """Returns it with the status of the merged history: fixed here, it may fail there."""
        events = self._ours.history.events(finding.id)
        status, note = outcome(events)
        if status == "fixed" and finding.last_seen > events[-1].time:
            self._ours.history.add(Event(finding.id, finding.last_seen, status := "regressed"))
        return replace(finding, status=status or finding.status, note=note)

    def _put(self, finding: Finding) -> None:
        if self._by_id.get(finding.id) != finding:
            self._by_id[finding.id] = self._changed[finding.id] = finding
