"""Keeps compiled kernels and logs within bounds, by removing the oldest."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from fuzzkern.workers.settings import Caps

_TRIM_EVERY_SECONDS = 120.0


def managed_cache() -> Path | None:
    """Where workers keep compiled kernels; None if the user has set TRITON_CACHE_DIR."""
    if os.environ.get("TRITON_CACHE_DIR"):
        return None
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "fuzzkern" / "triton"


def trim_cache(limit: int = Caps.cache) -> None:
    """Removes the oldest kernels, unless a run just has. Triton recompiles what is missing."""
    if (cache := managed_cache()) is None or not cache.is_dir():
        return
    stamp = cache / "trimmed"
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < _TRIM_EVERY_SECONDS:
            return
    remove_oldest(cache.glob("*/"), limit)
    with contextlib.suppress(OSError):
        stamp.touch()


def remove_oldest(entries: Iterable[Path], limit: int) -> None:
    """Removes the oldest of these files or folders, until the rest take at most `limit` bytes."""
    dated = []
    for entry in entries:
        with contextlib.suppress(OSError):  # Another run may be writing or trimming it.
            files = entry.iterdir() if entry.is_dir() else [entry]
            size = sum(file.stat().st_size for file in files)
            dated.append((entry.stat().st_mtime, size, entry))
    total = 0
    for _, size, entry in sorted(dated, reverse=True):
        if (total := total + size) > limit:
            with contextlib.suppress(OSError):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
