"""A pair's files, and the harness that makes it an ordinary target."""

from __future__ import annotations

import hashlib
import os
import pprint
import re
from dataclasses import dataclass
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.files import read_at_most
from fuzzkern.harness.sources import Source
from fuzzkern.store.workdir import Workdir, slug
from fuzzkern.synth.plan import Plan

_MOST_BYTES = 2**24
_HARNESS = '''\
"""Written by `fuzzkern audit`, which replaces it each time that it audits this pair."""

from fuzzkern.audit.pair import audited

target = audited(
    name={name!a},
    reference={reference!a},
    candidate={candidate!a},
    harness=__file__,
    plan={plan},
)
'''


@dataclass(frozen=True)
class Pair:
    """A reference and a candidate, each as a path or as source text."""

    label: str
    reference: Path | str
    candidate: Path | str

    def digest(self, *more: object) -> str:
        """Hashes the files, the modules beside them that they import, and `more`. Raises UsageError
        if one cannot be read."""
        sides = [self.reference, self.candidate]
        for side in sides:
            sides += [path for path in _neighbours(side) if path not in sides]
        return _digest(self.name, *(_read(side) for side in sides), *more)

    @property
    def name(self) -> str:
        """The target's name. It survives an edit to a file, and differs between folders."""
        stem = self.candidate.stem if isinstance(self.candidate, Path) else "inline"
        name = f"{stem[:60]}-{_digest(self.reference, self.candidate)[:8]}"
        return os.fsencode(name).decode(errors="replace")


@dataclass(frozen=True)
class Files:
    name: str
    reference: Path
    candidate: Path
    harness: Path

    @classmethod
    def of(cls, pair: Pair, workdir: Workdir) -> Files:
        """Writes inline sources to the workdir, since Triton compiles only from a file."""
        folder = workdir.path.resolve() / "audit" / slug(pair.name)
        folder.mkdir(parents=True, exist_ok=True)
        paths = []
        for role, side in (("reference", pair.reference), ("candidate", pair.candidate)):
            paths.append(side if isinstance(side, Path) else folder / f"inline_{role}.py")
            if isinstance(side, str):
                paths[-1].write_bytes(_read(side))
        return cls(pair.name, paths[0], paths[1], folder / "harness.py")

    @property
    def source(self) -> Source:
        return Source(str(self.harness), self.name)

    def write_harness(self, plan: Plan) -> None:
        data = pprint.pformat(plan.to_json(), width=90, sort_dicts=False)
        paths = {"reference": str(self.reference), "candidate": str(self.candidate)}
        text = _HARNESS.format(name=self.name, plan=data.replace("\n", "\n" + " " * 9), **paths)
        partial = self.harness.with_suffix(".partial")
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.harness)


def _neighbours(side: Path | str) -> list[Path]:
    if isinstance(side, str):
        return []
    lines = re.findall(rb"(?m)^\s*(?:from|import)\s(.*)", _read(side))
    names = (word.decode() for word in re.findall(rb"\w{1,100}", b" ".join(lines)))
    return [path for name in names if (path := side.with_name(f"{name}.py")).is_file()]


def _read(side: Path | str) -> bytes:
    if isinstance(side, str):
        return side.encode(errors="backslashreplace")
    return read_file(side, _MOST_BYTES)


def read_file(path: Path, limit: int) -> bytes:
    """Raises UsageError unless `path` is a readable plain file of at most `limit` bytes."""
    try:
        return read_at_most(path, limit)
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:16]
