"""What happened when: each finding's events, coverage over time, and what is news."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from datetime import datetime, timedelta

from fuzzkern.model.statistics import Sample
from fuzzkern.model.status import FAILING, Event

_ONE_NIGHT = timedelta(hours=24)


class History:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add(self, event: Event) -> None:
        """Stores the event, unless it is there already."""
        statement = "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        self._connection.execute(statement, astuple(event))

    def events(self, finding_id: str) -> list[Event]:
        query = "SELECT * FROM events WHERE finding = ? ORDER BY time"
        rows = self._connection.execute(query, [finding_id])
        return [Event(**{**row, "manual": bool(row["manual"])}) for row in rows]

    def add_sample(self, target: str, sample: Sample) -> None:
        statement = "INSERT OR IGNORE INTO coverage VALUES (?, ?, ?, ?, ?, ?)"
        self._connection.execute(statement, (target, *sample))

    def coverage(self, target: str, run: int | None = None) -> list[Sample]:
        query = "SELECT * FROM coverage WHERE target = ? AND run = coalesce(?, run) ORDER BY time"
        return [Sample(*row[1:]) for row in self._connection.execute(query, [target, run])]

    def add_warnings(self, run: int, texts: Iterable[str]) -> None:
        rows = ((run, text[:2000].encode(errors="backslashreplace").decode()) for text in texts)
        self._connection.executemany("INSERT OR IGNORE INTO warnings VALUES (?, ?)", rows)

    def warnings(self, run: int) -> list[str]:
        query = "SELECT text FROM warnings WHERE run = ? ORDER BY rowid"
        return [row[0] for row in self._connection.execute(query, [run])]

    def tonight(self) -> dict[str, str]:
        """For each target, the moment from which events are news: the start of its latest run."""
        runs: dict[str, list[sqlite3.Row]] = {}
        for row in self._connection.execute(
            "SELECT target, started, ended FROM run_targets JOIN runs ON runs.id = run"
            " ORDER BY started DESC"
        ):
            runs.setdefault(row["target"], []).append(row)
        return {target: _start_of_night(rows) for target, rows in runs.items()}

    def news(self, since: str | None = None) -> dict[str, str]:
        """Maps ids to "new", "back" or "fixed". `since` is ISO time in UTC, or else `tonight`."""
        starts = {} if since else self.tonight()
        found = {}
        for name, target, status, first, regressed, fixed in self._connection.execute(
            "SELECT id, target, findings.status, min(time),"
            " max(CASE events.status WHEN 'regressed' THEN time ELSE '' END),"
            " max(CASE events.status WHEN 'fixed' THEN time ELSE '' END)"
            " FROM events JOIN findings ON id = finding GROUP BY finding"
        ):
            start = since or starts.get(target, "")
            if status == "fixed" and fixed >= start:
                found[name] = "fixed"
            elif status in FAILING and regressed and regressed >= start:
                found[name] = "back"
            elif status in FAILING and first >= start:
                found[name] = "new"
        return found


def _start_of_night(latest_first: Sequence[sqlite3.Row]) -> str:
    """Returns when the latest run began, counting killed and overlapping runs as part of it."""
    start = latest_first[0]["started"]
    earliest = (datetime.fromisoformat(start) - _ONE_NIGHT).isoformat()
    for run in latest_first[1:]:
        if not (run["ended"] > start if run["ended"] else run["started"] > earliest):
            break
        start = run["started"]
    return start
