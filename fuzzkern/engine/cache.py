"""Keeps the cache of compiled kernels within bounds."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

_CACHE_BYTES = 2 * 2**30


def own_cache() -> Path | None:
    """Where workers keep compiled kernels; None if the user has chosen a place, which is theirs."""
    if os.environ.get("TRITON_CACHE_DIR"):
        return None
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "fuzzkern" / "triton"


def trim_cache(folder: Path, limit: int = _CACHE_BYTES) -> None:
    """Removes the oldest entries. Triton compiles again whatever it finds missing."""
    entries = []
    for entry in folder.glob("*/"):
        with contextlib.suppress(OSError):  # Another run may be writing or trimming it.
            size = sum(file.stat().st_size for file in entry.iterdir())
            entries.append((entry.stat().st_mtime, size, entry))
    total = 0
    for _, size, entry in sorted(entries, reverse=True):
        if (total := total + size) > limit:
            shutil.rmtree(entry, ignore_errors=True)
