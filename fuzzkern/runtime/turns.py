"""Makes the processes of a machine take turns at using much of one device's memory."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import os
import tempfile
import time
from collections.abc import Iterator

import torch

from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.trace import Unrunnable

MOST_SHARING = 4
_FOLDER = "/tmp"
"""Not `TMPDIR`, in which two runs on one card may differ."""
_POLL_SECONDS = 0.002
_LONGEST_WAIT_SECONDS = 600.0
"""No case takes this long, so by then the process that has the turn has been stopped."""
_LEFTOVER_BYTES = 2**28


@contextlib.contextmanager
def turn(device: str, clock: Clock, shared: bool = False) -> Iterator[None]:
    """Waits until no other process has the turn. Frees torch's cache before it passes it on.

    Up to `MOST_SHARING` processes can have a `shared` turn at once.
    """
    clock.enter(Phase.IDLE)  # No timeout applies to the wait.
    with contextlib.ExitStack() as held:
        # Only one process at a time waits for the turn itself, so its last holder goes after that.
        with _locked(_lock_file(device, "next")):
            if shared:
                seats = [_lock_file(device, f"seat{number}") for number in range(MOST_SHARING)]
                held.enter_context(_locked(*seats))
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            held.enter_context(_locked(_lock_file(device, "turn"), mode=mode))
        clock.enter(Phase.OURS)
        if device != "cpu":
            held.callback(_free_cache, device, torch.cuda.memory_allocated(device))
        yield


def is_taken(device: str) -> bool:
    """Whether `turn` would have to wait."""
    with contextlib.suppress(Unrunnable), _opened(_lock_file(device, "turn")) as descriptor:
        return not _try_lock(descriptor)
    return False  # `turn` then says what is wrong with the file.


def _free_cache(device: str, allocated_before: int) -> None:
    with contextlib.suppress(RuntimeError):  # The device is lost, and this process will end.
        if torch.cuda.memory_allocated(device) > allocated_before + _LEFTOVER_BYTES:
            gc.collect()  # A kernel's exception is in a cycle with its tensors.
        torch.cuda.empty_cache()


@functools.cache
def _lock_file(device: str, role: str) -> str:
    """Named by the GPU's UUID, since its number depends on `CUDA_VISIBLE_DEVICES`."""
    name = device if device == "cpu" else torch.cuda.get_device_properties(device).uuid
    folder = _FOLDER if os.access(_FOLDER, os.W_OK) else tempfile.gettempdir()
    return os.path.join(folder, f"fuzzkern-{name}.{role}")


@contextlib.contextmanager
def _locked(*paths: str, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Locks whichever of the files is free first."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(_opened(path)) for path in paths]
        while not any(_try_lock(descriptor, mode) for descriptor in descriptors):
            if time.monotonic() > deadline:
                raise Unrunnable(f"another process has kept {paths[0]} locked for too long")
            time.sleep(_POLL_SECONDS)
        yield


def _try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    """Opens a file that every user can lock. The lock ends with the block, or with the process."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)
        except FileExistsError:
            descriptor = os.open(path, flags)
    except OSError as error:
        raise Unrunnable(f"cannot take a turn at the device's memory: {error}") from None
    try:
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.
        os.close(descriptor)
