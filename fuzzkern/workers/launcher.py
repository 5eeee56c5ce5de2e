"""The interfaces of a worker and of what starts one, on this machine or on another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from fuzzkern.harness.sources import Source
from fuzzkern.runtime.channel import Message
from fuzzkern.workers.settings import Limits


class MachineTrouble(Exception):
    """A device, a disk or a node failed. That says nothing about a kernel."""


class Interrupted(Exception):
    """The caller no longer wants the answer."""


class WorkerStatus(Protocol):
    @property
    def counts(self) -> Counter[str]: ...
    @property
    def slowest(self) -> float: ...


class AnyWorker(Protocol):
    """A local or remote worker. `processes.Worker` documents the methods."""

    is_worn: bool

    @property
    def status(self) -> WorkerStatus: ...
    def load(self, interrupted: Callable[[], bool] = ...) -> None: ...
    def send(self, kind: str, **fields: Any) -> None: ...
    def receive(
        self, interrupted: Callable[[], bool] = ..., timeout: Callable[[], float] | None = ...
    ) -> Message: ...
    def drain(self) -> list[Message]: ...
    def close(self) -> None: ...


class WorkerLauncher(Protocol):
    """Starts workers on one device."""

    device: str

    @property
    def name(self) -> str: ...
    @property
    def plain(self) -> WorkerLauncher:
        """A launcher for the same device whose workers start with no harness imported."""

    def specialised(self, source: Source) -> WorkerLauncher:
        """A launcher that has already imported the harness, if that is safe and saves time."""

    def worker(self, source: Source, limits: Limits, log: Path | None) -> AnyWorker: ...
