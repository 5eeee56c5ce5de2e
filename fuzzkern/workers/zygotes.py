"""The supervisor's handle on the processes that workers are forked from."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fuzzkern.backends.devices import check_name
from fuzzkern.errors import UsageError
from fuzzkern.harness.sources import Source
from fuzzkern.workers.cache import own_cache
from fuzzkern.workers.lineage import environment_for
from fuzzkern.workers.processes import Worker
from fuzzkern.workers.restarts import Backoff
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.signals import STOP_SIGNALS
from fuzzkern.workers.zygote import WORKER

_LAUNCH = "import sys; sys.path[:0] = sys.argv[3:]; import fuzzkern.workers.zygote as z; z.main()"
_IMPORT_SECONDS = 600
_EXIT_SECONDS = 10


class _Root:
    """The first zygote, which is started again if it is killed.

    The process ends when its socket closes, and its workers end with it.
    """

    def __init__(self, device: str) -> None:
        self._device, self._lock, self._closed = device, threading.Lock(), False
        self.devices = self._start()

    def request(self, message: bytes, descriptors: list[int]) -> None:
        with self._lock:
            try:
                socket.send_fds(self._control, [message], descriptors)
            except OSError:
                if self._closed:
                    raise UsageError("the run is over") from None
                self._stop()
                self._start()
                socket.send_fds(self._control, [message], descriptors)

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _start(self) -> tuple[str, ...]:
        backoff = Backoff()
        while True:
            with tempfile.TemporaryFile() as output:
                self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    arguments = (str(theirs.fileno()), self._device, *sys.path)
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-c", _LAUNCH, *arguments],
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        env=self._environment(),
                        start_new_session=True,
                    )
                try:
                    if not (answer := self._control.recv(4096).decode()):
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            self._process.wait(_EXIT_SECONDS)
                except BaseException:
                    self._stop()
                    raise
                if answer and not answer.startswith("!"):
                    return tuple(answer.split())
                was_killed = -(self._process.poll() or 0) in STOP_SIGNALS
                self._stop()
                output.seek(0)
                said = output.read().decode(errors="replace").strip()[-1500:]
            if answer or not was_killed:
                raise UsageError(answer[1:] or f"workers cannot start:\n{said}")
            backoff.after_kill("while it imported torch", lambda: self._closed)

    def _stop(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _environment(self) -> dict[str, str]:
        environment = environment_for("zygote") | {"PYTHONUNBUFFERED": "1"}
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if self._device == "cpu" else {}
        environment |= {"TRITON_CACHE_DIR": str(cache)} if (cache := own_cache()) else {}
        environment.pop("NOTIFY_SOCKET", None)
        return environment


class _Specialised:
    """A fork of the first zygote that has imported a harness."""

    def __init__(self, control: socket.socket) -> None:
        self.control = control
        weakref.finalize(self, control.close)


@dataclass
class Zygote:
    """A `WorkerLauncher` on this machine. One process serves every device, as it never starts CUDA."""

    _root: _Root
    device: str
    _own: _Specialised | None = None

    @property
    def name(self) -> str:
        return self.device

    @property
    def plain(self) -> Zygote:
        return replace(self, _own=None)

    @property
    def devices(self) -> tuple[str, ...]:
        """All that were asked for; `device` starts as the first."""
        return self._root.devices

    def on(self, device: str) -> Zygote:
        return replace(self, device=device)

    def specialised(self, source: Source) -> Zygote:
        if self._own:
            return self
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            message = json.dumps([source.location, source.name]).encode()
            self._root.request(message, [theirs.fileno()])
        ours.settimeout(_IMPORT_SECONDS)
        with contextlib.suppress(OSError):
            if ours.recv(64):
                return replace(self, _own=_Specialised(ours))
        ours.close()
        return self

    def worker(self, source: Source, limits: Limits, log: Path | None) -> Worker:
        backoff = Backoff()
        while not (worker := Worker(self._fork, source, limits, log)).was_born:
            worker.close()
            backoff.after_kill("as was the process that forks them", lambda: False)
        return worker

    def _fork(self, descriptors: list[int]) -> None:
        message = WORKER + self.device.encode()
        if self._own:
            with contextlib.suppress(OSError):  # If it was killed, the first zygote stands in.
                socket.send_fds(self._own.control, [message], descriptors)
                return
        self._root.request(message, descriptors)


@contextlib.contextmanager
def start_zygote(device: str) -> Iterator[Zygote]:
    check_name(device)
    with contextlib.closing(_Root(device)) as root:
        yield Zygote(root, root.devices[0])
