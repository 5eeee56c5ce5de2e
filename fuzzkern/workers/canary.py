"""Work that is known to be right. If it fails, the machine is at fault and not a kernel."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch

from fuzzkern.harness.target import Target
from fuzzkern.model.clock import Clock, Phase

_LEAST_FREE_BYTES = 2**24
"""Room for a compiler's files."""
_SPARE_DEVICE_BYTES = 2**28


def check(target: Target, device: str, clock: Clock) -> str:
    """What is wrong with this machine; empty if nothing is."""
    clock.enter(Phase.OURS)
    try:
        return _disk_trouble() or _device_trouble(device)
    finally:
        clock.enter(Phase.IDLE)


def _disk_trouble() -> str:
    try:
        cache = Path(os.environ.get("TRITON_CACHE_DIR") or tempfile.gettempdir())
        for folder in (tempfile.gettempdir(), cache):
            os.makedirs(folder, exist_ok=True)
            if _is_full(folder):
                return f"the disk that holds {folder} is full"
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:  # A quota shows only so.
                file.write(bytes(2**16))
    except OSError as error:
        return f"compilers cannot write their files: {error}"
    return ""


def _is_full(where: str | Path) -> bool:
    disk = os.statvfs(where)
    no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES
    return bool(no_room or (disk.f_files and not disk.f_favail))


def _device_trouble(device: str) -> str:
    size = 2**16 if device == "cpu" else 2**22
    try:
        torch.empty(_SPARE_DEVICE_BYTES, dtype=torch.uint8, device=device)
        numbers = torch.arange(size, device=device).float()
        total = int((numbers * 3 + 1).long().flip(0).sum())  # Exact in float32.
    except torch.OutOfMemoryError:
        return "its memory is taken up by something else"
    except RuntimeError as error:
        return f"a plain torch operator fails on it: {str(error).strip().splitlines()[0]}"
    if total != 3 * size * (size - 1) // 2 + size:
        return "a plain torch operator gives a wrong answer on it"
    return ""
