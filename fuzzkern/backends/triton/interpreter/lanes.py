"""Turning a block of pointers and a mask into memory that is safe to touch."""

from __future__ import annotations

import ctypes
import linecache
from typing import Any, Literal, NamedTuple

import numpy as np

from fuzzkern.backends.triton.interpreter.bounds import Bounds
from fuzzkern.backends.triton.interpreter.formats import Handle, stored_as
from fuzzkern.backends.triton.interpreter.running import kernel_frame, running
from fuzzkern.model.trace import BadAccess

# The whole address space as a buffer, so that kernels work on tensors where they lie.
# It starts at 1 because numpy takes a null pointer to mean "allocate".
_ADDRESS_SPACE: Any = (ctypes.c_char * 2**60).from_address(1)


class Lanes(NamedTuple):
    """The lanes of one access that go ahead, and those that were suppressed."""

    memory: np.ndarray
    """From the lowest address to the highest. Index it and do no more: it may span 16 GB."""
    indices: np.ndarray
    """Into `memory`, for each lane that goes ahead."""
    active: np.ndarray | None
    """Which lanes those are. None means all, and then `indices` has the block's shape."""
    suppressed: np.ndarray | None = None


def resolve(pointers: Handle, mask: np.ndarray | None, access: Literal["read", "write"]) -> Lanes:
    stored = stored_as(pointers.dtype.element_ty)
    width = stored.itemsize
    active = None if mask is None else _cover(mask)
    addresses = pointers.data if active is None else pointers.data[active]
    if not addresses.size:
        return Lanes(np.empty(0, stored), addresses, active)
    low, high = _extremes(addresses)

    suppressed = None
    bounds = running.bounds
    if bounds and ((low | high) % width or not bounds.holds(low, high + width)):
        valid = bounds.valid(addresses, width)
        if not valid.all():
            _record(bounds, int(addresses[~valid][0]), pointers, access)
            wanted = np.ones(pointers.data.shape, bool) if active is None else active
            suppressed = np.zeros_like(wanted)
            suppressed[wanted] = ~valid.ravel()
            active, addresses = wanted & ~suppressed, addresses[valid]
            if not addresses.size:
                return Lanes(np.empty(0, stored), addresses, active, suppressed)
            low, high = _extremes(addresses)

    memory = np.ndarray(((high - low) // width + 1,), stored, _ADDRESS_SPACE, low - 1)
    return Lanes(memory, (addresses - low) >> (width.bit_length() - 1), active, suppressed)


def _extremes(addresses: np.ndarray) -> tuple[int, int]:
    if addresses.size == 1:
        return addresses.item(), addresses.item()
    # On small blocks these take a fraction of the time of `min` and `max`.
    return addresses.item(addresses.argmin()), addresses.item(addresses.argmax())


def _cover(mask: np.ndarray) -> np.ndarray | None:
    """Record the mask's state as a feature, and drop the mask if it lets every lane through."""
    count = np.count_nonzero(mask)
    state = "all" if count == mask.size else "some" if count else "none"
    frame, function = kernel_frame()
    running.trace.features.add(f"{function}:{frame.f_lineno}:mask:{state}")
    return None if count == mask.size else mask


def _record(
    bounds: Bounds, address: int, pointers: Handle, access: Literal["read", "write"]
) -> None:
    if running.trace.bad_access is not None:
        return
    frame, _ = kernel_frame()
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, line).strip()
    tensor, offset = bounds.describe(address, pointers.origin)
    running.trace.bad_access = BadAccess(
        access, running.kernel, file, line, source, tensor, offset, running.program
    )
