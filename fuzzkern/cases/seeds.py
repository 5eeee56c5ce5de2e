"""The starting cases that ship with bundled targets."""

from __future__ import annotations

import json

from fuzzkern.cases.case import Case
from fuzzkern.spec.sources import Source, bundled, shipped


def seed_cases(source: Source) -> list[Case]:
    path = shipped("seeds") / f"{source.location}.json"
    if source.location not in bundled() or not path.is_file():
        return []
    return [Case.from_json(data) for data in json.loads(path.read_text())]
