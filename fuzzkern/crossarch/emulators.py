"""A handle on the process that compiles launches for one architecture. It imports no torch."""

from __future__ import annotations

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from fuzzkern.errors import HarnessError
from fuzzkern.harness.sources import Source
from fuzzkern.runtime.channel import Channel, Message
from fuzzkern.runtime.children import Child

LOAD_SECONDS = 600
LAUNCHER_SECONDS = 120
"""For a launcher's own code on the CPU, between one compile and the next."""
_CASE_BYTES = 2 * 2**30
"""What a launcher allocates on a GPU is host memory here."""
_MOST_DEATHS = 5
"""Crashes in a row before giving up. Each costs seconds, and the harness would go on crashing."""
_POLL_SECONDS = 0.05
_ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    "TRITON_OVERRIDE_ARCH": "",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    # Or else `load_inline` would rebuild, for another card, an extension that workers are using.
    "TORCH_EXTENSIONS_DIR": os.devnull,
}


class Emulator:
    """The process starts on demand, and again if it dies. It ends with the thread that uses it."""

    def __init__(self, arch: str, source: Source, cache: Path | None = None) -> None:
        self.arch, self._source, self._cache = arch, source, cache
        self._child: Child | None = None
        self._domains: dict[str, Any] | None = None
        self._broken = ""
        self._deaths = 0
        self._most_resident = math.inf

    def start(self) -> None:
        """Starts the process unless it runs already, without waiting for it."""
        if self._child is not None or self._broken:
            return
        self._child = Child("fuzzkern.crossarch.emulator", self.arch, _ENVIRONMENT, self._cache)
        self._channel, self._domains = Channel(self._child.socket.detach()), None
        self._most_resident = math.inf

    def domains(self) -> dict[str, Any]:
        """Each target's domain, as JSON. Raises HarnessError if the harness does not load."""
        self.start()
        if self._domains is None and not self._broken:
            try:
                source = self._source
                self._domains = self._exchange("load", location=source.location, name=source.name)
                self._most_resident = self._resident() + _CASE_BYTES
            except HarnessError as error:
                self._broken = f"{error} (while loading the harness for {self.arch})"
        if self._domains is None or self._broken:
            raise HarnessError(self._broken)
        return self._domains

    def ask(self, kind: str, target: str, **fields: Any) -> dict[str, Any]:
        """Sends one request and returns its answer, whose "gap" says what went wrong, if so."""
        try:
            self.domains()
            assert self._child is not None
            self._child.output.truncate(0)
            answer = self._exchange(kind, target=target, **fields)
        except HarnessError as error:
            self._deaths += 1
            self._broken = str(error) if self._deaths >= _MOST_DEATHS else self._broken
            return {"gap": str(error)}
        self._deaths = 0
        return answer

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._channel.connection.close()
        self._child = None

    def _exchange(self, kind: str, **fields: Any) -> Any:
        try:
            self._channel.send(kind, **fields)
            answer = self._receive()
        except (EOFError, OSError):
            answer = {"message": self._exit_reason()}
        if "value" in answer:
            return answer["value"]
        self.close()
        raise HarnessError(answer["message"])

    def _receive(self) -> Message:
        while not self._channel.connection.poll(_POLL_SECONDS):
            if self._resident() > self._most_resident:
                return {"message": f"the launcher takes over {_CASE_BYTES >> 30} GB of memory"}
        return self._channel.receive()

    def _resident(self) -> int:
        assert self._child is not None
        try:
            return psutil.Process(self._child.process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def _exit_reason(self) -> str:
        assert self._child is not None
        code = self._child.process.wait()
        if code == -signal.SIGALRM:
            return "the target's own code did not return in time"
        last_line = self._child.printed().rpartition("\n")[2][:300]
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return f"the process that emulates {self.arch} {how}" + f": {last_line}" * bool(last_line)


@contextlib.contextmanager
def emulating(archs: Sequence[str], source: Source, cache: Path | None) -> Iterator[list[Emulator]]:
    """Starts an emulator for each architecture, and closes them when the block ends."""
    with contextlib.ExitStack() as stack:
        emulators = [Emulator(arch, source, cache) for arch in archs]
        for emulator in emulators:
            stack.callback(emulator.close)
            emulator.start()
        yield emulators
