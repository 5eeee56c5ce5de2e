"""Source lines for a report: those around a place, or whole definitions."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

Excerpt = dict[str, Any]
_BEFORE, _AFTER = 10, 4
_WIDEST = 200
_MOST_LINES = 150
"""Lines over all definitions. Those that no longer fit are named, with no lines."""
_MOST_DEFINITIONS = 12


def around(location: str) -> list[Excerpt]:
    """The lines around a `file:line`; nothing if it cannot be read."""
    file, _, number = location.rpartition(":")
    lines = linecache.getlines(file) if file and number.isdecimal() else []
    if not lines or not 0 < (line := int(number)) <= len(lines):
        return []
    first = max(line - _BEFORE, 1)
    return [_excerpt(file, first, lines[first - 1 : line + _AFTER]) | {"marked": line}]


def of(functions: Iterable[FunctionType]) -> list[Excerpt]:
    found: list[Excerpt] = []
    room = _MOST_LINES
    for function in functions:
        try:
            lines, first = inspect.getsourcelines(function.__code__)
        except (OSError, SyntaxError):  # Made by exec, or edited since.
            continue
        kept = lines[:room] if len(lines) <= room or not found else []
        room -= len(kept)
        about = {"name": function.__qualname__, "omitted": len(lines) - len(kept)}
        found.append(_excerpt(function.__code__.co_filename, first, kept) | about)
        if len(found) == _MOST_DEFINITIONS:
            break
    return found


def _excerpt(file: str, first: int, lines: Sequence[str]) -> Excerpt:
    tidy = [line.rstrip().expandtabs(4)[:_WIDEST] for line in lines]
    return {"file": file, "first": first, "lines": tidy}
