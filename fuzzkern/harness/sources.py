"""Resolves what the user typed after `--target` to harness files, without importing them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.model.names import unknown

ENTRY_POINTS = "fuzzkern.targets"
_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Source:
    """Where to load targets from."""

    location: str
    """A bundled name, an entry-point name, or an absolute path ending in .py."""
    name: str | None = None
    """One target there, or None for all of them."""

    def __str__(self) -> str:
        named_file = self.name and self.location.endswith(".py")
        return f"{self.location}:{self.name}" if named_file else self.location

    @classmethod
    def parse(cls, stored: str, name: str) -> Source:
        """The inverse of `str`, for the target of this name."""
        return cls(stored.removesuffix(f":{name}"), name)

    @property
    def path(self) -> Path | None:
        """The file to load; None for an entry point."""
        return (
            Path(self.location) if self.location.endswith(".py") else bundled().get(self.location)
        )


def shipped(folder: str) -> Path:
    """`harnesses` or `seeds`: inside the package once installed, beside it in a checkout."""
    inside = _PACKAGE / folder
    return inside if inside.is_dir() else _PACKAGE.parent / folder


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("harnesses").glob("[!_]*.py"))}


def entry_points() -> dict[str, metadata.EntryPoint]:
    return {point.name: point for point in metadata.entry_points(group=ENTRY_POINTS)}


def resolve(typed: str) -> list[Source]:
    """The sources for a name, a file or a folder. Raises UsageError if there are none."""
    if typed in bundled():
        return [Source(typed)]
    if match := re.fullmatch(r"(.*?\.py)(?::(.+))?", typed, re.DOTALL):
        path = Path(match[1]).expanduser().resolve()
        if not path.is_file():
            raise UsageError(f"no such harness file: {match[1]}")
        return [Source(str(path), match[2])]
    if typed in entry_points():
        return [Source(typed)]
    folder = Path(typed).expanduser()
    if not typed or not folder.is_dir():
        raise UsageError(unknown("target", typed, [*bundled(), *entry_points()]))
    # Helper modules and scripts in the folder are not run.
    paths = [p for p in sorted(folder.resolve().rglob("*.py")) if _is_harness(p, folder.resolve())]
    if not paths:
        raise UsageError(f"no harness in {typed}: no .py file there uses fuzzkern.target")
    return [Source(str(path)) for path in paths]


def _is_harness(path: Path, folder: Path) -> bool:
    if any(part[0] in "._" or part == "site-packages" for part in path.relative_to(folder).parts):
        return False
    text = path.read_bytes()
    return b"fuzzkern" in text and re.search(rb"\btarget\b|\bmodule\(", text) is not None
