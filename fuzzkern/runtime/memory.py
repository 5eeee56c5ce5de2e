"""Tensors between guard zones of poison, and what a kernel did to them."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuzzkern.model.layouts import FAR
from fuzzkern.model.trace import Region, Unrunnable
from fuzzkern.runtime.device_checks import Job, Kind

POISONS = (0xFF, 0x7B)
"""Bytes that read as NaN, and as a huge finite number (352 in e4m3fn), in every floating dtype."""
GUARD = 2**14
"""Bytes on each side: more than one block of an unmasked tail."""
_FAR_SPAN = FAR // 4
_ALIGNMENT = 512
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_wrap_zones = True
_in_use: weakref.WeakValueDictionary[tuple, torch.Tensor] = weakref.WeakValueDictionary()


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, in which NaN equals itself."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def read_all(values: Sequence[torch.Tensor]) -> list[Any]:
    """The numbers in these 0-d tensors of one dtype. It waits for the device once, not for each."""
    if len({value.device for value in values}) != 1:
        return [value.item() for value in values]
    return torch.stack([*values]).tolist()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to just past the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def is_far(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return span(shape, strides) >= _FAR_SPAN


def wrap_zone(elements: int, itemsize: int) -> int:
    """The bytes before a tensor of this span in which a wrapped int32 offset can land."""
    return FAR * (itemsize if elements > FAR else elements * itemsize > FAR)


@contextlib.contextmanager
def wrap_zones(wanted: bool) -> Iterator[None]:
    """Without them, a wrapped offset that no probe stops faults the device or hits a tensor."""
    global _wrap_zones
    usual, _wrap_zones = _wrap_zones, wanted
    try:
        yield
    finally:
        _wrap_zones = usual


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def extent(tensor: torch.Tensor) -> range:
        size = span(tensor.shape, tensor.stride()) * tensor.element_size()
        return range(tensor.data_ptr(), tensor.data_ptr() + size)

    a, b = extent(first), extent(second)
    return first.device == second.device and max(a.start, b.start) < min(a.stop, b.stop)


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`copy_`, also for a broadcast destination."""
    if 0 in tensor.stride():
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor, values = tensor[distinct], values[distinct]
    tensor.copy_(values)


@dataclass(frozen=True)
class Damage:
    """Memory that changed."""

    tensor: str
    inside: bool
    """One of the tensor's own elements, as against a gap or a guard zone."""
    where: str


class Buffer:
    """One tensor with its guard zones. Its elements start out as poison too."""

    _FAR_SPAN = _FAR_SPAN
    """From this many elements on, only guard zones and likely places are poisoned."""

    def __init__(
        self,
        name: str,
        like: torch.Tensor,
        strides: Sequence[int],
        poison: int,
        offset: int = 0,
        *,
        slack: bool = False,
    ) -> None:
        """With `slack` the storage runs on into the guard zone, as that of a slice would."""
        self.name, self._poison = name, poison
        size = like.element_size()
        self.is_far = span(like.shape, strides) >= self._FAR_SPAN
        has_zone = self.is_far and _wrap_zones
        self._front = GUARD + (wrap_zone(span(like.shape, strides), size) if has_zone else 0)
        used = (offset + max(span(like.shape, strides), like.numel() * slack)) * size
        total = self._front + used + GUARD
        if self.is_far:
            is_dense = used <= 4 * like.numel() * size
            self._raw = _far_bytes(total, like.device, name if slack else None, is_dense)
        else:
            self._raw = _aligned_bytes(total, like.device, poison)
        storage = self._raw.untyped_storage()[self._front : total if slack else total - GUARD]
        self.tensor = like.new_empty(0).set_(storage, offset, like.shape, strides)
        start = self._raw.data_ptr()
        self.region = Region(
            name,
            start + self._front + offset * size,
            size,
            tuple(like.shape),
            tuple(strides),
            (start, start + total),
        )
        self._snapshot: torch.Tensor | None = None
        if self.is_far:
            self._guard_zones().fill_(poison)
            if like.device.type != "cpu":
                _poison_near(self._raw, self.region, poison)

    def fill(self, values: torch.Tensor) -> None:
        """Writes an input's values, which from now on must stay as they are."""
        assign(self.tensor.detach(), values)
        self._snapshot = self._watched().clone()

    def jobs(self) -> list[Job]:
        """Returns jobs for a device checker. If there are any and all read 0, nothing changed."""
        start, end = self.region.buffer
        if self.is_far:
            return []
        if self._snapshot is not None:
            return [Job(Kind.COPY, start, self._snapshot.data_ptr(), end - start)]
        return [Job(Kind.FILLED, zone, self._poison, GUARD) for zone in (start, end - GUARD)]

    def damage(self) -> list[Damage]:
        if self._snapshot is not None and torch.equal(self._watched(), self._snapshot):
            return []
        return [found for found in (self._damage_inside(), self._damage_outside()) if found]

    def _elements(self, raw: torch.Tensor) -> torch.Tensor:
        """The tensor's bits within a copy of the buffer. The kernel cannot restride this view."""
        region = self.region
        first = (region.address - region.buffer[0]) // region.itemsize
        return raw.view(_BITS[region.itemsize]).as_strided(region.shape, region.strides, first)

    def _watched(self) -> torch.Tensor:
        return self._elements(self._raw) if self.is_far else self._raw

    def _damage_inside(self) -> Damage | None:
        if self._snapshot is None:
            return None
        before = self._snapshot if self.is_far else self._elements(self._snapshot)
        changed = (self._elements(self._raw) != before).nonzero()
        if not len(changed):
            return None
        return Damage(
            self.name, True, f"{len(changed)} elements, the first at {changed[0].tolist()}"
        )

    def _damage_outside(self) -> Damage | None:
        if self.is_far or self._snapshot is None:
            if not (changed := self._guard_zones().ne(self._poison)).any():
                return None
            if self.is_far:  # Its gaps are too large to search.
                zone, byte = changed.nonzero()[0].tolist()
                return self._damage_at(byte + (len(self._raw) if zone else self._front) - GUARD)
        outside = self._raw ^ self._poison
        self._elements(outside).fill_(0)
        if not outside.any():
            return None
        return self._damage_at(int(outside.nonzero()[0]))

    def _guard_zones(self) -> torch.Tensor:
        """Both as one view, so that the usual answer costs one comparison."""
        gap = len(self._raw) - self._front
        return self._raw.as_strided((2, GUARD), (gap, 1), self._front - GUARD)

    def _damage_at(self, position: int) -> Damage:
        byte = position + self.region.buffer[0] - self.region.address
        return Damage(self.name, False, f"at element offset {byte // self.region.itemsize}")


def _aligned_bytes(size: int, device: torch.device, poison: int) -> torch.Tensor:
    """Aligned as CUDA memory is, which covers any declared `align`. A CPU's has only 64 bytes."""
    if device.type != "cpu":
        return torch.full((size,), poison, dtype=torch.uint8, device=device)
    raw = torch.full((size + _ALIGNMENT,), poison, dtype=torch.uint8, device=device)
    start = -raw.data_ptr() % _ALIGNMENT
    return raw.set_(raw.untyped_storage()[start : start + size])


def _poison_near(raw: torch.Tensor, region: Region, poison: int) -> None:
    """Poisons what lies round a far tensor's rows, and where a wrapped or dense offset lands."""
    shape, strides, size = [*region.shape], region.strides, region.itemsize
    axis = max(range(len(shape)), key=lambda at: (shape[at] - 1) * strides[at])
    rows, shape[axis] = shape[axis], 1
    first, stride = region.address - region.buffer[0], strides[axis] * size
    row = span(shape, strides) * size + 2 * GUARD
    if row >= stride:
        raw.fill_(poison)
        return
    windows = raw.as_strided((rows, row), (stride, 1), first - GUARD)
    past_the_wrap = max(len(raw) - first - FAR * size, 0)
    dense = raw[first : first + math.prod(region.shape) * size + GUARD]
    for part in (windows, raw[: past_the_wrap + 2 * GUARD], dense):
        part.fill_(poison)


def _far_bytes(
    size: int, device: torch.device, shared_as: str | None, is_dense: bool
) -> torch.Tensor:
    """Gigabytes that are not initialised. A CPU commits only the pages that are touched.

    A GPU commits them all, so there the runs of one case share those that have the same name.
    """
    try:
        if device.type != "cpu":
            if (raw := _in_use.get((shared_as, size, device))) is None:
                raw = torch.empty(size, dtype=torch.uint8, device=device)
            if shared_as:
                _in_use[shared_as, size, device] = raw
            return raw
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except (OSError, torch.OutOfMemoryError) as error:
        what = "out of memory for a tensor" if is_dense else "no room for strides past 2^31"
        raise Unrunnable(f"{what} ({size >> 30} GB)") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # A kernel built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE if is_dense else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
