"""Findings and run statistics in SQLite."""

from __future__ import annotations

import json
import os
import sqlite3
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fuzzkern.errors import UsageError
from fuzzkern.model.finding import Finding
from fuzzkern.model.statistics import Statistics
from fuzzkern.model.status import Event, after
from fuzzkern.store import rows
from fuzzkern.store.connection import now, transaction
from fuzzkern.store.history import History
from fuzzkern.store.tracking import Track, untracked

if TYPE_CHECKING:
    import sqlite_utils

_MAPPINGS = ("environment", "waivers", "notes", "kernels", "unreached", "inapplicable")
_TRIED_COUNTS = ("cases", "errors", "stalled")
"""One of these counts is set once a run has tried a case, even if that ended the run."""
_RANKED = """
    SELECT * FROM findings
    WHERE target = coalesce(?, target) AND (? OR status NOT IN ('duplicate', 'waived'))
    ORDER BY status = 'fixed', status = 'ignored',
        CASE severity WHEN 'critical' THEN 0 WHEN 'major' THEN 1 WHEN 'minor' THEN 3 ELSE 2 END,
        NOT tolerance_free, target, found_at_case, id
"""


class Database:
    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        """`name` is what error messages call the database."""
        self.connection, self._name = connection, name
        self.history = History(connection)

    @cached_property
    def _tables(self) -> sqlite_utils.Database:
        import sqlite_utils  # It imports numpy, for which commands that only look need not wait.

        return sqlite_utils.Database(self.connection)

    def close(self) -> None:
        self.connection.close()

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self.connection)

    def put(self, table: str, row: Mapping[str, Any]) -> int:
        """Inserts or replaces a row, and returns its row id."""
        with self.transaction():
            return self._tables.table(table).insert(dict(row), replace=True).last_rowid or 0

    def put_all(self, table: str, many: Iterable[dict[str, Any]]) -> None:
        """`put` for many rows, at a small part of its cost."""
        with self.transaction():
            self._tables.table(table).insert_all(many, replace=True)

    def save(self, finding: Finding, environment: Mapping[str, str] | None = None) -> str:
        """Stores what a run saw, in `environment` if that is not the finding's own.

        Returns the status, which also depends on the stored one: see `model.status.after`.
        """
        with self.transaction():
            query = "SELECT status, note, first_seen, last_seen FROM findings WHERE id = ?"
            stored = dict(self.connection.execute(query, [finding.id]).fetchone() or {})
            status, moment = after(stored.get("status"), finding.status), now("seconds")
            kept: dict[str, Any] = {"first_seen": moment, "last_seen": moment} | stored
            kept["status"] = status
            kept |= {} if finding.status == "fixed" else {"last_seen": moment}
            self.put("findings", rows.to_row(replace(finding, **kept)))
            if status != stored.get("status"):
                self.history.add(rows.event(finding.id, status, environment or finding.environment))
        return status

    def mark(self, finding_id: str, status: str, note: str = "") -> None:
        """Stores a status that a user set with `fuzzkern triage`."""
        note = note.encode(errors="backslashreplace").decode()  # SQLite takes valid UTF-8 only.
        with self.transaction():
            statement = "UPDATE findings SET status = ?, note = ? WHERE id = ?"
            self.connection.execute(statement, [status, note, finding_id])
            self.history.add(Event(finding_id, now(), status, True, note))

    def findings(
        self, target: str | None = None, hidden: bool = False, track: Track = untracked
    ) -> list[Finding]:
        """Returns findings in rank order. `hidden` adds the duplicates and the waived ones."""
        stored = self.connection.execute(_RANKED, [target, hidden]).fetchall()
        return [rows.from_row(row) for row in track(stored, "reading findings")]

    def summaries(self) -> list[dict[str, Any]]:
        """Returns `findings()` as JSON documents, several times faster than building them."""
        return [rows.summary(row) for row in self.connection.execute(_RANKED, [None, False])]

    def tally(self) -> Counter[tuple[str, str]]:
        """The number of findings for each target and status."""
        query = "SELECT target, status, count(*) FROM findings GROUP BY target, status"
        counted = self.connection.execute(query)
        return Counter({(target, status): count for target, status, count in counted})

    def finding(self, prefix: str) -> Finding:
        """Looks a finding up by a prefix of its id. A duplicate's id gives the one kept."""
        query = "SELECT * FROM findings WHERE id >= :id AND id < :id || char(1114111) LIMIT 2"
        usable = prefix and prefix.isprintable()
        matches = self.connection.execute(query, {"id": prefix}).fetchall() if usable else []
        if len(matches) != 1:
            problem = "more than one finding starts with" if matches else "no finding"
            raise UsageError(
                f"{problem} {prefix!r} in {self._name}; `fuzzkern findings` lists them"
            )
        found = rows.from_row(matches[0])
        return self.finding(found.merged_into) if found.merged_into else found

    def ids(self) -> set[str]:
        return {row[0] for row in self.connection.execute("SELECT id FROM findings")}

    def evidence(self, finding_id: str) -> dict[str, Any]:
        """What a report shows of the finding, as captured while it failed; it may be empty."""
        query = "SELECT data FROM evidence WHERE finding = ?"
        row = self.connection.execute(query, [finding_id]).fetchone()
        return json.loads(row[0]) if row else {}

    def evidenced(self) -> dict[str, str]:
        """For each finding that has evidence, the hash of the kernel that it shows."""
        query = "SELECT finding, json_extract(data, '$.kernel') FROM evidence"
        return {row[0]: row[1] for row in self.connection.execute(query)}

    def save_evidence(self, finding_id: str, evidence: Mapping[str, Any]) -> None:
        self.put("evidence", {"finding": finding_id, "data": json.dumps(evidence)})

    def start_run(self, seed: int, settings: Mapping[str, Any]) -> int:
        row = {"started": now(), "seed": str(seed), "settings": json.dumps(settings)}
        return self.put("runs", row | {"uid": uuid.uuid4().hex})

    def end_run(self, run: int) -> None:
        with self.transaction():
            self.connection.execute("UPDATE runs SET ended = ? WHERE id = ?", [now(), run])

    def save_statistics(self, run: int, statistics: Statistics) -> None:
        fields = {name: value for name, value in vars(statistics).items() if name != "latest"}
        # They share a column, where a fourth item marks those that are out of reach.
        marked = {name: [*line, True] for name, line in fields.pop("out_of_reach").items()}
        fields["unreached"] = {**statistics.unreached, **marked}
        row = {k: json.dumps(v) if isinstance(v, Mapping) else v for k, v in fields.items()}
        self.put("run_targets", {"run": run, **row, "source": rows.storable(statistics.source)})

    def ran_on_gpu(self, target: str) -> bool:
        query = "SELECT 1 FROM run_totals WHERE target = ? AND gpu IS NOT NULL"
        return self.connection.execute(query, [target]).fetchone() is not None

    def worker_seconds(self) -> dict[str, float]:
        """Returns the search workers' time on each target, summed over all runs."""
        query = "SELECT target, sum(worker_seconds) FROM run_targets GROUP BY target"
        return {row[0]: row[1] for row in self.connection.execute(query)}

    def statistics(self) -> dict[str, Statistics]:
        """Returns each target's counts and time summed over runs; the rest is the latest run's.

        `latest` and the notes are those of the latest run that got as far as a case.
        """
        totals: dict[str, Statistics] = {}
        for run, target, seconds, worked, stored in self.connection.execute(
            "SELECT run, target, seconds, worker_seconds, counts"
            " FROM run_targets JOIN runs ON id = run ORDER BY started DESC, run DESC"
        ):
            if target not in totals:
                totals[target] = self._run_details(run, target)
            total, counts = totals[target], Counter[str](json.loads(stored))
            total.seconds += seconds
            total.worker_seconds += worked
            total.counts += counts
            if total.latest is None and any(counts[name] for name in _TRIED_COUNTS):
                details = self._run_details(run, target)
                total.latest = replace(
                    details, seconds=seconds, worker_seconds=worked, counts=counts
                )
                total.notes = details.notes
        return dict(sorted(totals.items()))

    def _run_details(self, run: int, target: str) -> Statistics:
        query = "SELECT * FROM run_targets WHERE run = ? AND target = ?"
        row = self.connection.execute(query, [run, target]).fetchone()
        plain = {key: row[key] for key in ("target", "features", "corpus")}
        plain["source"] = os.fsdecode(row["source"])
        mappings = {key: json.loads(row[key]) for key in _MAPPINGS}
        missed = mappings["unreached"].items()
        mappings["unreached"] = {name: line for name, line in missed if len(line) == 3}
        mappings["out_of_reach"] = {name: line[:3] for name, line in missed if len(line) > 3}
        return Statistics(**plain, **mappings)
