"""The starting cases that ship with bundled targets."""

from __future__ import annotations

import logging
from collections.abc import Callable

from fuzzkern.fuzzer.validation import parse_json, read_case
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.sources import Source, bundled, shipped
from fuzzkern.model.case import Case

_log = logging.getLogger(__name__)


def seed_cases(
    source: Source,
    domain: Domain | None = None,
    warn: Callable[[str], object] = _log.warning,
) -> list[Case]:
    """The target's valid seeds. `warn` is told of each that is malformed or outside the domain."""
    path = shipped("seeds") / f"{source.location}.json"
    if source.location not in bundled() or not path.is_file():
        return []
    try:
        if not isinstance(listed := parse_json(path.read_bytes()), list):
            raise ValueError("it must hold a list of cases")
    except (ValueError, OSError) as error:
        warn(f"skipped the seed file {path}: {error}")
        return []
    cases = []
    for number, data in enumerate(listed, start=1):
        try:
            case, ignored = read_case(data, domain)
        except ValueError as error:
            warn(f"skipped seed {number} of {path}: {error}")
            continue
        cases.append(case)
        for part in ignored:
            warn(f"ignored a part of seed {number} of {path}: {part}")
    return cases
