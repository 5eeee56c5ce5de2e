"""The cap on the memory of a large case, and what keeps a case under it."""

from __future__ import annotations

import contextlib
import gc
import math
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from fuzzkern.model.clock import Clock
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime import turns

_SHARE_OF_HOST, _SHARE_OF_GPU = 0.25, 0.75
"""Of all the memory. The host also holds every worker, and whatever else the user runs."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WAIT_SECONDS = 3.0
_stated = 0
_is_held = False


def state_cap(size: int) -> None:
    """Sets this process's cap, in bytes. With 0 it is a share of the device's memory."""
    global _stated
    _stated = size


def cap(device: str) -> int:
    return _stated or int(total(device) * (_SHARE_OF_HOST if device == "cpu" else _SHARE_OF_GPU))


def total(device: str) -> int:
    """The device's memory, or a container's limit if that is less."""
    if device != "cpu":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It may say "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def free(device: str) -> int:
    """What this process could allocate now."""
    if device == "cpu":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def wait_for(size: int, device: str) -> None:
    """Raises Unrunnable if so many bytes are not free, even after a few seconds."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while (left := free(device)) < size:
        if time.monotonic() > deadline:
            needs = f"it needs {size / 2**30:.1f} GB"
            raise Unrunnable(f"out of memory: {needs}, and {left / 2**30:.1f} GB are free")
        time.sleep(0.1)


@contextlib.contextmanager
def held(device: str, clock: Clock, needed: float = math.inf) -> Iterator[None]:
    """Takes the device's turn, and applies the cap until the block ends. Calls may nest.

    On a GPU, processes share the turn if the bytes `needed` by all of them fit half of it.
    Past the cap an allocation on a GPU fails, and on a CPU the supervisor ends the worker.
    """
    global _is_held
    if _is_held:
        yield
        return
    shared = device != "cpu" and needed * turns.MOST_SHARING <= total(device) / 2
    with turns.turn(device, clock, shared), contextlib.ExitStack() as undo:
        if device == "cpu":
            undo.callback(clock.allow_memory, 0)
            undo.callback(gc.collect)
            clock.allow_memory(cap(device))
        else:
            index = torch.device(device).index
            usual = torch.cuda.get_per_process_memory_fraction(index)
            undo.callback(_restore_fraction, usual, index)
            share = (torch.cuda.memory_allocated(device) + cap(device)) / total(device)
            torch.cuda.set_per_process_memory_fraction(min(share, usual), index)
        _is_held = True
        try:
            yield
        finally:
            _is_held = False


def _restore_fraction(usual: float, index: int | None) -> None:
    with contextlib.suppress(RuntimeError):  # The device is lost, and this process will end.
        torch.cuda.set_per_process_memory_fraction(usual, index)


@contextlib.contextmanager
def failing_at_the_cap(device: str, addresses: int) -> Iterator[None]:
    """Makes an allocation fail on a CPU too, for work that is not worth the worker's life.

    `addresses` are the bytes that the block will map and never touch.
    """
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    if device == "cpu" and usual[0] == resource.RLIM_INFINITY:
        limit = psutil.Process().memory_info().data + addresses + cap(device) * 7 // 8
        resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, usual)
