"""A finding as a row of the database, and back."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fuzzkern.model.case import Case
from fuzzkern.model.cause import Cause
from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.status import Event
from fuzzkern.model.verdict import Violation
from fuzzkern.store.connection import now

_AS_IS = (
    *("id", "target", "gate", "kind", "status", "merged_into"),
    *("hits", "found_at_case", "first_seen", "last_seen", "note", "impact"),
)


def storable(path: str) -> str | bytes:
    """Returns the path as text, or as bytes if it is not UTF-8. `os.fsdecode` is the inverse."""
    try:
        return path.encode().decode()
    except UnicodeEncodeError:
        return os.fsencode(path)


def to_row(finding: Finding) -> dict[str, Any]:
    worst = finding.worst_violation
    return {
        **{name: getattr(finding, name) for name in _AS_IS},
        "source": storable(finding.source),
        "minimised": finding.minimised,
        "tolerance_free": finding.tolerance_free,
        "reproduced": json.dumps(finding.reproduced),
        "violation": json.dumps(asdict(finding.violation)),
        "cause": json.dumps(finding.cause.to_json()),
        "depends_on": json.dumps(finding.depends_on),
        "minimal_case": finding.case.dumps(),
        "original_case": finding.original.dumps(),
        "environment": json.dumps(finding.environment),
        "severity": finding.severity and finding.severity.value,
        "amplified": finding.amplified,
        "worst_case": finding.worst.dumps() if finding.worst else "null",
        "worst_violation": json.dumps(worst and asdict(worst)),
        "covers": json.dumps(finding.covers),
    }


def from_row(row: Mapping[str, Any]) -> Finding:
    failed, runs = json.loads(row["reproduced"])
    worst, worst_violation = json.loads(row["worst_case"]), json.loads(row["worst_violation"])
    return Finding(
        **{name: row[name] for name in _AS_IS},
        source=os.fsdecode(row["source"]),
        minimised=bool(row["minimised"]),
        reproduced=(failed, runs),
        violation=Violation(**json.loads(row["violation"])),
        cause=Cause.from_json(json.loads(row["cause"])),
        depends_on=tuple(json.loads(row["depends_on"])),
        case=Case.loads(row["minimal_case"]),
        original=Case.loads(row["original_case"]),
        environment=json.loads(row["environment"]),
        severity=row["severity"] and Severity(row["severity"]),
        amplified=bool(row["amplified"]),
        worst=worst and Case.from_json(worst),
        worst_violation=worst_violation and Violation(**worst_violation),
        covers=tuple(json.loads(row["covers"])),
    )


def summary(row: Mapping[str, Any]) -> dict[str, Any]:
    """The finding as `findings --json` gives it. A key, once released, stays."""
    # One call parses them about twice as quickly as several.
    texts = ("minimal_case", "violation", "reproduced", "depends_on", "worst_case")
    case, violation, (failed, runs), depends_on, worst = json.loads(
        f"[{','.join([row[name] for name in texts])}]"
    )
    return {
        "id": row["id"],
        "target": row["target"],
        "gate": row["gate"],
        "kind": row["kind"],
        "severity": row["severity"],
        "impact": row["impact"],
        "status": row["status"],
        "tolerance_free": bool(row["tolerance_free"]),
        "hits": row["hits"],
        "dims": case["dims"],
        "dtype": case["dtype"],
        "found_at_case": row["found_at_case"],
        "message": violation["message"],
        "location": violation["location"] or None,
        "depends_on": depends_on,
        "minimised": bool(row["minimised"]),
        "flaky": failed < runs,
        "reproduced": {"failed": failed, "runs": runs},
        "case": case,
        "worst": worst,
        "amplified": bool(row["amplified"]),
        "source": os.fsdecode(row["source"]),
        "environment": dict(_environment(row["environment"])),
        "first_seen": row["first_seen"],
        "last_seen": row["last_seen"],
        "note": row["note"],
    }


@functools.lru_cache
def _environment(text: str) -> Mapping[str, str]:
    """Parses an environment. Cached, since most findings have the same one."""
    return json.loads(text)


def event(finding_id: str, status: str, environment: Mapping[str, str]) -> Event:
    """Returns the history event for a status that a run has just observed."""
    kernel, commit = environment.get("kernel", ""), environment.get("commit", "")
    device = environment.get("gpu", "CPU")
    return Event(finding_id, now(), status, False, "", kernel, commit, device)
