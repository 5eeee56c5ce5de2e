"""Which devices a run gets, and how many workers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from fuzzkern.errors import UsageError
from fuzzkern.workers.launcher import WorkerLauncher
from fuzzkern.workers.zygotes import start_zygote

_MOST_CORES_A_DEVICE = 8


@dataclass(frozen=True)
class Fleet:
    homes: Sequence[WorkerLauncher]
    cores: int
    """For each device."""

    @property
    def compilers(self) -> int:
        """For each device."""
        return 0 if self.homes[0].device == "cpu" else self._spare_cores

    @property
    def workers(self) -> int:
        """In all. A few keep a GPU busy, and the other cores are left for compiling and triage."""
        each = self._spare_cores if self.homes[0].device == "cpu" else self._spare_cores // 2
        return max(each, 1) * len(self.homes)

    @property
    def _spare_cores(self) -> int:
        return max(min(self.cores - 1, _MOST_CORES_A_DEVICE), 0)


@contextlib.contextmanager
def start_fleet(device: str, ray_address: str | None = None) -> Iterator[Fleet]:
    if ray_address is None:
        with start_zygote(device) as zygote:
            homes = [zygote.on(own) for own in zygote.devices]
            yield Fleet(homes, len(psutil.Process().cpu_affinity()) // len(homes))
        return
    try:
        from fuzzkern.workers.remote import connect
    except ModuleNotFoundError as error:
        raise UsageError(f"--ray needs fuzzkern's `ray` extra: {error}") from None
    with connect(ray_address, device) as (remote, cores):
        yield Fleet(remote, cores)
