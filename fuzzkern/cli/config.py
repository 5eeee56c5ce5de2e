"""`run --config`: a TOML file that gives defaults for the command's options, and lists targets."""

from __future__ import annotations

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from fuzzkern.errors import UsageError
from fuzzkern.files import read_at_most
from fuzzkern.harness.sources import bundled, entry_points
from fuzzkern.model.names import unknown

_MOST_BYTES = 2**20
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "float": ((int, float), "a number"),
    "integer": ((int,), "a whole number"),
    "boolean": ((bool,), "true or false"),
}


@dataclass(frozen=True)
class Entry:
    """What `--target` takes, with settings for those targets alone."""

    target: str
    weight: float = 1.0
    timeout: float | None = None
    memory_gb: float | None = None


def load(context: click.Context, _: click.Parameter, path: Path | None) -> list[Entry]:
    """Sets the context's defaults, and returns the targets."""
    if path is None:
        return []
    options = {p.name: p for p in context.command.params if p.name and p.name != "config"}
    try:
        given = _keys(tomllib.loads(read_at_most(path, _MOST_BYTES).decode("utf-8-sig")), options)
        listed = given.pop("targets", [])
        entries = [_entry(item, path.parent) for item in _as_list(listed)]
        context.default_map = {key: _value(options[key], value) for key, value in given.items()}
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if "workdir" in given:
        context.default_map["workdir"] = path.parent / Path(given["workdir"]).expanduser()
    return entries


def _keys(table: Mapping[str, Any], known: Mapping[str, Any], what: str = "key") -> dict[str, Any]:
    """Returns the table with `_` for `-` in its keys. Raises ValueError for an unknown key."""
    given = {key.replace("-", "_"): value for key, value in table.items()}
    for key in given:
        if key not in known:
            raise ValueError(unknown(what, key, known))
    return given


def _value(option: click.Parameter, value: Any) -> Any:
    kinds, wanted = _KINDS.get(option.type.name.split()[0], ((str,), "a string"))
    values = _as_list(value) if option.multiple else [value]
    for item in values:
        if type(item) not in kinds:
            raise ValueError(f"{option.name} must be {wanted}, not {item!r}")
        try:
            option.type.convert(item, None, None)
        except click.BadParameter as error:
            raise ValueError(f"{option.name}: {error.message}") from None
    return values if option.multiple else value


def _entry(given: Any, folder: Path) -> Entry:
    table = given if isinstance(given, dict) else {"target": given}
    settings = _keys(table, {f.name: f for f in fields(Entry)}, "key in a target's table:")
    if not isinstance(typed := settings.pop("target", None), str):
        raise ValueError(f'each of targets must be a string or {{target = "..."}}, not {given!r}')
    for key, value in settings.items():
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"the {key} of {typed} must be a positive number, not {value!r}")
    is_name = typed in bundled() or typed in entry_points()
    beside = folder / Path(typed).expanduser()
    is_path = not is_name and (
        ".py" in typed or "/" in typed or beside.is_dir() or Path(typed).is_dir()
    )
    return Entry(str(beside) if typed and is_path else typed, **settings)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
