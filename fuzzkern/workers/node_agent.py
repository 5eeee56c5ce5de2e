"""The part of the supervisor that stays beside the workers on another machine.

It watches their time and memory as `processes` does here, and writes nothing but the compile cache.
"""

from __future__ import annotations

import contextlib
import platform
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.sources import Source
from fuzzkern.runtime.channel import Message
from fuzzkern.workers.cache import trim_cache
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.launcher import Interrupted, MachineTrouble
from fuzzkern.workers.processes import Worker
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.zygotes import Zygote, start_zygote

_RECEIVE_SECONDS = 0.25
_ABANDONED_SECONDS = 900.0


@dataclass
class _Slot:
    worker: Worker | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_closing: bool = False
    used: float = field(default_factory=time.monotonic)


class NodeAgent:
    """Its methods are called from many threads. Each answers with plain data."""

    def __init__(self, device: str) -> None:
        self._device, self._held = device, contextlib.ExitStack()
        self._root: Zygote | None = None
        self._zygotes: dict[Source, Zygote] = {}
        self._slots: dict[str, _Slot] = {}
        self._lock = threading.Lock()

    def hello(self) -> str:
        """Starts the zygote if need be. Returns the host's name."""
        with self._lock:
            self._root = self._root or self._held.enter_context(start_zygote(self._device))
        return platform.node()

    def load(self, key: str, source: Source, limits: Limits) -> Message:
        slot = self._slots.setdefault(key, _Slot())
        self._end_abandoned()
        with slot.lock:
            if slot.is_closing:
                return {}
            slot.worker = worker = self._zygote_for(source).worker(source, limits, None)
        return self._call(key, lambda _: worker.load(lambda: slot.is_closing))

    def send(self, key: str, kind: str, fields: Message) -> Message:
        return self._call(key, lambda worker: worker.send(kind, **fields))

    def receive(self, key: str, timeout: float) -> Message:
        """Returns the worker's next message, or none after a short wait."""
        until = time.monotonic() + _RECEIVE_SECONDS
        return self._call(
            key, lambda w: w.receive(lambda: time.monotonic() > until, lambda: timeout)
        )

    def end(self, key: str) -> Message:
        """Ends the worker. Returns what it had sent, and the end of what it printed."""
        slot = self._slots.setdefault(key, _Slot())
        slot.is_closing = True
        with slot.lock:
            if (worker := slot.worker) is None:
                return {}
            del self._slots[key]
            with contextlib.closing(worker):
                return {"value": worker.drain(), "printed": worker.printed()} | _status_of(worker)

    def _call(self, key: str, action: Callable[[Worker], Any]) -> Message:
        slot = self._slots.get(key)
        if slot is None or slot.worker is None:
            return {"trouble": "its node has been restarted"}
        with slot.lock:
            answer: Message = {}
            try:
                answer["value"] = None if slot.is_closing else action(slot.worker)
            except Interrupted:
                pass
            except Death as death:
                answer["death"] = vars(death)
            except HarnessError as error:
                answer["broken"] = str(error)
            slot.used = time.monotonic()
            return answer | _status_of(slot.worker)

    def _zygote_for(self, source: Source) -> Zygote:
        self.hello()
        if self._root is None:
            raise MachineTrouble("workers cannot start")
        if source not in self._zygotes:
            self._zygotes[source] = self._root.specialised(source)
        return self._zygotes[source]

    def _end_abandoned(self) -> None:
        """Ends the workers that the supervisor gave up on while this node was out of reach."""
        for key, slot in list(self._slots.items()):
            if time.monotonic() - slot.used > _ABANDONED_SECONDS and not slot.lock.locked():
                self.end(key)
                self._slots.pop(key, None)
        trim_cache()


def _status_of(worker: Worker) -> Message:
    status = worker.status
    return {"counts": dict(status.counts), "slowest": status.slowest, "is_worn": worker.is_worn}
