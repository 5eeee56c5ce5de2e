"""Which code a target runs: hashes of its source files, and their git commit."""

from __future__ import annotations

import hashlib
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from fuzzkern.harness.target import Target
from fuzzkern.runtime.reach import reach

_GIT_SECONDS = 10


def provenance(target: Target) -> dict[str, str]:
    """Hashes of the harness and of every user file that the kernel reaches, and their commit."""
    harness = Path(target.file)
    reached = [path for path in map(Path, reach(target.kernel).files) if path != harness]
    files = [path for path in (*reached, harness) if path.is_file()]
    found = {"harness": _digest([harness]) if harness in files else "", "kernel": _digest(files)}
    return found | ({"commit": commit} if (commit := _commit(files)) else {})


def _digest(files: Iterable[Path]) -> str:
    """A hash of the contents alone, so that it is the same wherever they are installed."""
    return hashlib.sha256(b"".join(sorted(path.read_bytes() for path in files))).hexdigest()[:16]


def _commit(files: Sequence[Path]) -> str:
    """The commit of the first file that git tracks, leaving out installed libraries."""
    tried: set[Path] = set()
    for path in files:
        if path.parent in tried or "site-packages" in path.parts:
            continue
        tried.add(folder := path.parent)
        if _git(folder, "ls-files", "--", path.name) and (
            head := _git(folder, "rev-parse", "HEAD")
        ):
            root = _git(folder, "rev-parse", "--show-toplevel")
            inside = (str(file) for file in files if file.resolve().is_relative_to(root))
            changed = _git(folder, "status", "--porcelain", "--untracked-files=no", "--", *inside)
            return head + ("-dirty" if changed else "")
    return ""


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode(errors="surrogateescape").strip()
