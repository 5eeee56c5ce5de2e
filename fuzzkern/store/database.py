"""Findings and run statistics in SQLite."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlite_utils

from fuzzkern.errors import UsageError
from fuzzkern.store import rows, schema
from fuzzkern.triage.finding import HIDDEN, Finding

_BUSY_SECONDS = 30
_MAPPINGS = ("environment", "waivers", "notes", "kernels", "unreached")


@dataclass
class Statistics:
    """What has been done to one target, in one run or over all of them."""

    target: str
    source: str
    environment: Mapping[str, str]
    waivers: Mapping[str, str]
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    """Cases, outcomes, and for each gate the cases that exercised it."""
    features: int = 0
    corpus: int = 0
    notes: Mapping[str, str] = field(default_factory=dict)
    """An example reason for each outcome other than "judged"."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """Each Triton kernel launched, and the feedback that it gives."""
    unreached: Mapping[str, list[Any]] = field(default_factory=dict)
    """Each feature inside them that no case reached, with its file, line and source."""

    @property
    def tested(self) -> bool:
        return self.counts["judged"] * 2 > self.counts["cases"]

    @property
    def cases_per_second(self) -> float:
        return self.counts["cases"] / self.seconds if self.seconds else 0.0


class Database:
    def __init__(self, path: Path | None, name: str) -> None:
        """With no path, the database is an empty one in memory. Messages call it `name`."""
        connection = sqlite3.connect(path or ":memory:", _BUSY_SECONDS, isolation_level=None)
        self._db = sqlite_utils.Database(connection)
        self._name = name
        self._migrate()

    def _migrate(self) -> None:
        version = self._version()
        if version > schema.VERSION:
            raise UsageError(
                f"{self._name} has format {version}, and this fuzzkern reads up to"
                f" {schema.VERSION}; upgrade fuzzkern"
            )
        if version == schema.VERSION:
            return
        if version == 0 and self._db.table_names() and self._version() == 0:
            raise UsageError(f"{self._name} is a database, but not one of fuzzkern's")
        self._db.enable_wal()
        self._db.execute("BEGIN IMMEDIATE")
        for script in schema.MIGRATIONS[self._version() :]:
            for statement in script.split(";"):
                self._db.conn.execute(statement)
        self._db.conn.execute(f"PRAGMA user_version = {schema.VERSION}")
        self._db.conn.execute("COMMIT")

    def _version(self) -> int:
        return self._db.execute("PRAGMA user_version").fetchone()[0]

    def close(self) -> None:
        self._db.close()

    def save(self, finding: Finding) -> None:
        stored = self._db.execute("SELECT first_seen FROM findings WHERE id = ?", [finding.id])
        (first_seen,) = stored.fetchone() or (_now(),)
        dated = replace(finding, first_seen=first_seen, last_seen=_now())
        self._db.table("findings").insert(rows.to_row(dated), replace=True)

    def findings(self, target: str | None = None, hidden: bool = False) -> list[Finding]:
        """Open before fixed, tolerance-free first, then oldest first."""
        query = "SELECT * FROM findings WHERE ?1 IS NULL OR target = ?1"
        found = (rows.from_row(row) for row in self._db.query(query, [target]))
        return sorted(
            (own for own in found if hidden or own.status not in HIDDEN),
            key=lambda f: (
                f.status == "fixed",
                not f.tolerance_free,
                f.target,
                f.found_at_case,
                f.id,
            ),
        )

    def finding(self, prefix: str) -> Finding:
        """By its id or the start of it. A merged finding's id leads to the one that was kept."""
        query = "SELECT * FROM findings WHERE substr(id, 1, length(?1)) = ?1 LIMIT 2"
        matches = list(self._db.query(query, [prefix])) if prefix and prefix.isprintable() else []
        if len(matches) != 1:
            problem = "more than one finding starts with" if matches else "no finding"
            raise UsageError(
                f"{problem} {prefix!r} in {self._name}; `fuzzkern findings` lists them"
            )
        found = rows.from_row(matches[0])
        return self.finding(found.merged_into) if found.merged_into else found

    def ids(self) -> set[str]:
        return {row[0] for row in self._db.execute("SELECT id FROM findings")}

    def start_run(self, seed: int, settings: Mapping[str, Any]) -> int:
        row = {"started": _now(), "seed": str(seed), "settings": json.dumps(settings)}
        return int(self._db.table("runs").insert(row).last_pk or 0)

    def end_run(self, run: int) -> None:
        self._db.table("runs").update(run, {"ended": _now()})

    def save_statistics(self, run: int, statistics: Statistics) -> None:
        row = {
            k: json.dumps(v) if isinstance(v, Mapping) else v for k, v in vars(statistics).items()
        }
        self._db.table("run_targets").insert({"run": run, **row}, replace=True)

    def statistics(self) -> dict[str, Statistics]:
        """Counts and time add up over runs; everything else is the latest run's."""
        totals: dict[str, Statistics] = {}
        for row in self._db.query("SELECT * FROM run_targets ORDER BY run"):
            del row["run"]
            row |= {key: json.loads(row[key]) for key in _MAPPINGS}
            latest = Statistics(**{**row, "counts": Counter(json.loads(row["counts"]))})
            if earlier := totals.get(latest.target):
                latest.seconds += earlier.seconds
                latest.counts += earlier.counts
            totals[latest.target] = latest
        return totals


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
