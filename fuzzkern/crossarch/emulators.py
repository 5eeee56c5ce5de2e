"""A handle on a process that stands in for a GPU of one architecture. It imports no torch."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from fuzzkern.errors import HarnessError
from fuzzkern.harness.sources import Source
from fuzzkern.workers.channel import Channel, Message
from fuzzkern.workers.lineage import environment_for

LOAD_SECONDS = 600
LAUNCHER_SECONDS = 120
"""For a launcher's own code on the CPU, between one compile and the next."""
_CASE_BYTES = 2 * 2**30
"""What a launcher allocates on a GPU is host memory here."""
_MOST_DEATHS = 5
"""In a row. Each costs seconds, and a harness that does this will go on doing it."""
_POLL_SECONDS = 0.05
_LAUNCH = (
    "import sys; sys.path[:0] = sys.argv[3:]; import fuzzkern.crossarch.emulator as e; e.main()"
)
_ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    "TRITON_OVERRIDE_ARCH": "",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    # Or else `load_inline` would rebuild, for another card, an extension that workers are using.
    "TORCH_EXTENSIONS_DIR": os.devnull,
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Emulator:
    """The process starts on demand, and again if it dies. It ends with the thread that uses it."""

    def __init__(self, arch: str, source: Source, cache: Path | None = None) -> None:
        self.arch, self._source, self._cache = arch, source, cache
        self._process: subprocess.Popen[bytes] | None = None
        self._domains: dict[str, Any] | None = None
        self._broken = ""
        self._deaths = 0
        self._most_resident = math.inf

    def start(self) -> None:
        """Returns at once."""
        if self._process is not None or self._broken:
            return
        environment = environment_for("emulator") | _ENVIRONMENT
        environment |= {"TRITON_CACHE_DIR": str(self._cache)} if self._cache else {}
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCH, str(theirs.fileno()), self.arch, *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
            )
        self._channel, self._domains = Channel(ours.detach()), None
        self._most_resident = math.inf

    def domains(self) -> dict[str, Any]:
        """Each target's, as JSON. Raises HarnessError if the harness does not load there."""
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
        """Whatever goes wrong there comes back as the answer's "gap"."""
        try:
            self.domains()
            self._output.truncate(0)
            answer = self._exchange(kind, target=target, **fields)
        except HarnessError as error:
            self._deaths += 1
            self._broken = str(error) if self._deaths >= _MOST_DEATHS else self._broken
            return {"gap": str(error)}
        self._deaths = 0
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._channel.connection.close()
            self._output.close()
        self._process = None

    def _exchange(self, kind: str, **fields: Any) -> Any:
        try:
            self._channel.send(kind, **fields)
            answer = self._receive()
        except (EOFError, OSError):
            answer = {"message": self._last_words()}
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
        assert self._process is not None
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def _last_words(self) -> str:
        assert self._process is not None
        code = self._process.wait()
        if code == -signal.SIGALRM:
            return "the target's own code did not return in time"
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return f"the process that emulates {self.arch} {how}" + (f": {said}" if said else "")


@contextlib.contextmanager
def emulating(archs: Sequence[str], source: Source, cache: Path | None) -> Iterator[list[Emulator]]:
    """One for each architecture, all starting at once."""
    with contextlib.ExitStack() as stack:
        emulators = [Emulator(arch, source, cache) for arch in archs]
        for emulator in emulators:
            stack.callback(emulator.close)
            emulator.start()
        yield emulators
