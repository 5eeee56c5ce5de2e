"""Reads files that users supply."""

from __future__ import annotations

import stat
from pathlib import Path


def read_at_most(path: Path, limit: int) -> bytes:
    """Reads the file. Raises ValueError if it is too large, or a pipe or device."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a plain file")
    if status.st_size > limit:
        raise ValueError(f"it has {status.st_size:,} bytes, and the limit is {limit:,}")
    return path.read_bytes()
