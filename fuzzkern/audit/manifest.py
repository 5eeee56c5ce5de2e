"""Reads a JSONL manifest. A row that cannot be used becomes a result that says why."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

from fuzzkern.audit.files import Pair, read_file
from fuzzkern.audit.result import Result
from fuzzkern.errors import UsageError

_MOST_BYTES = 2**30


def read_manifest(path: Path) -> list[Pair | Result]:
    data = read_file(path, _MOST_BYTES)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell writes.
        data = data.decode("utf-16", errors="replace").encode()
    lines = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), start=1)
    rows = [_row(line, number, path) for number, line in lines if line.strip()]
    if not rows:
        raise UsageError(f"{path} lists no pair")
    return rows


def _row(line: bytes, number: int, path: Path) -> Pair | Result:
    label = f"line {number}"
    try:
        row = json.loads(line.decode())
        if not isinstance(row, dict):
            raise ValueError('a row is an object such as {"reference": ..., "candidate": ...}')
        named = row.get("id", row.get("name"))
        label = label if named is None else str(named)
        reference, candidate = (_side(row, key, path.parent) for key in ("reference", "candidate"))
    except (ValueError, RuntimeError, OSError) as error:
        return Result(label, "broken", f"{path}:{number}: {error}")
    by_path = named is None and isinstance(candidate, Path)
    return Pair(row["candidate"] if by_path else label, reference, candidate)


def _side(row: dict[str, Any], key: str, folder: Path) -> Path | str:
    location, source = row.get(key), row.get(f"{key}_source")
    if (location is None) == (source is None) or not isinstance(location or source, str):
        raise ValueError(f'give either "{key}", a path, or "{key}_source", as a string')
    if location is None or "\n" in location:
        return str(source or location)
    return (folder / Path(location).expanduser()).resolve()
