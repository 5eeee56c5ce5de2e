"""The supervisor's handle on the processes that workers are forked from."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator

from fuzzkern.engine.cache import own_cache
from fuzzkern.errors import UsageError
from fuzzkern.execution.devices import check_name
from fuzzkern.spec.sources import Source
from fuzzkern.worker.zygote import WORKER

_LAUNCH = "import sys; sys.path[:0] = sys.argv[3:]; import fuzzkern.worker.zygote as z; z.main()"
_IMPORT_SECONDS = 600


class Zygote:
    """The process ends when its socket closes, and its workers end with it."""

    def __init__(self, control: socket.socket, device: str) -> None:
        self._control, self.device = control, device
        self._lock = threading.Lock()
        weakref.finalize(self, control.close)

    def fork_worker(self, descriptors: list[int]) -> None:
        self._request(WORKER, descriptors)

    def specialised(self, source: Source) -> Zygote:
        """One that has already imported the harness, where that is safe and saves time."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._request(json.dumps([source.location, source.name]).encode(), [theirs.fileno()])
        ours.settimeout(_IMPORT_SECONDS)
        with contextlib.suppress(TimeoutError):
            if ours.recv(64):
                return Zygote(ours, self.device)
        ours.close()
        return self

    def _request(self, message: bytes, descriptors: list[int]) -> None:
        with self._lock:
            try:
                socket.send_fds(self._control, [message], descriptors)
            except OSError:
                raise UsageError("the process that starts workers was killed") from None


@contextlib.contextmanager
def start_zygote(device: str) -> Iterator[Zygote]:
    check_name(device)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # A fixed hash seed keeps the order of sets, and so a seeded run, the same each time.
    environment = {"PYTHONHASHSEED": "0", **os.environ, "PYTHONUNBUFFERED": "1"}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    environment |= {"TRITON_CACHE_DIR": str(cache)} if (cache := own_cache()) else {}
    with ours, tempfile.TemporaryFile() as output:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _LAUNCH, str(theirs.fileno()), device, *sys.path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        try:
            answer = ours.recv(4096).decode()
            if not answer or answer.startswith("!"):
                output.seek(0)
                said = output.read().decode(errors="replace").strip()[-1500:]
                raise UsageError(answer[1:] or f"workers cannot start:\n{said}")
            yield Zygote(ours, answer)
        finally:
            process.kill()
            process.wait()
