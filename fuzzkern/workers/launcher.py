"""What the engine needs of a worker and of the place it comes from, here or on another machine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from fuzzkern.harness.sources import Source
from fuzzkern.workers.channel import Message
from fuzzkern.workers.settings import Limits


class MachineTrouble(Exception):
    """A device, a disk or a node failed. That says nothing about a kernel."""


class Interrupted(Exception):
    """The caller no longer wants the answer."""


class Readings(Protocol):
    @property
    def counts(self) -> Counter[str]: ...
    @property
    def slowest(self) -> float: ...


class AnyWorker(Protocol):
    """`processes.Worker` documents these."""

    is_worn: bool

    @property
    def board(self) -> Readings: ...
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
        """The same, with no harness imported."""

    def specialised(self, source: Source) -> WorkerLauncher:
        """One that has already imported the harness, where that is safe and saves time."""

    def worker(self, source: Source, limits: Limits, log: Path | None) -> AnyWorker: ...
