"""Reads a corpus folder, to which people may have added files."""

from __future__ import annotations

from pathlib import Path

from fuzzkern.files import read_at_most
from fuzzkern.fuzzer.validation import parse_json, read_case
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import MAX_CASE_BYTES, Case

_MOST_COMPLAINTS = 40
"""A harness that has been narrowed may leave out hundreds of entries."""


def read_corpus(folder: Path, domain: Domain | None) -> tuple[list[Case], list[str]]:
    """Returns the cases, and a warning for each file that is invalid or outside the domain."""
    cases, complaints = [], []
    for file in sorted(folder.glob("*.[jJ][sS][oO][nN]")):
        try:
            case, ignored = read_case(parse_json(read_at_most(file, MAX_CASE_BYTES)), domain)
        except (ValueError, OSError, RecursionError) as error:
            complaints.append(f"skipped the corpus entry {file}: {error}")
            continue
        cases.append(case)
        complaints += (f"ignored a part of the corpus entry {file}: {part}" for part in ignored)
    if further := complaints[_MOST_COMPLAINTS:]:
        complaints[_MOST_COMPLAINTS:] = [f"and {len(further)} more such problems in {folder}"]
    return cases, complaints
