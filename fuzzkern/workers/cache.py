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


def own_cache() -> Path | None:
    """Where workers keep compiled kernels; None if the user has chosen a place, which is theirs."""
    if os.environ.get("TRITON_CACHE_DIR"):
        return None
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "fuzzkern" / "triton"


def trim_cache(limit: int = Caps.cache) -> None:
    """Unless some run has just done so. Triton compiles again whatever it finds missing."""
    if (cache := own_cache()) is None or not cache.is_dir():
        return
    stamp = cache / "trimmed"
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < _TRIM_EVERY_SECONDS:
            return
    remove_oldest(cache.glob("*/"), limit)
    with contextlib.suppress(OSError):
        stamp.touch()


def remove_oldest(entries: Iterable[Path], limit: int) -> None:
    """Until these files, or folders of files, take at most `limit` bytes."""
    dated = []
    for entry in entries:
        with contextlib.suppress(OSError):  # Another run may be writing or trimming it.
            size = sum(
                own.stat().st_size for own in (entry.iterdir() if entry.is_dir() else [entry])
            )
            dated.append((entry.stat().st_mtime, size, entry))
    total = 0
    for _, size, entry in sorted(dated, reverse=True):
        if (total := total + size) > limit:
            with contextlib.suppress(OSError):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
