"""Takes what a worker prints, so that a log file that cannot grow never fails a kernel's print."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import threading
from pathlib import Path

MAX_LOG_BYTES = 2**22
_TAIL_BYTES = 2**15
_CHUNK_BYTES = 2**20
"""One read empties a pipe, which holds no more than this."""
_POLL_MILLISECONDS = 200


class WorkerLog:
    """A pipe, and a thread that copies from it to the log file."""

    def __init__(self, path: Path | None) -> None:
        self._file = path.open("ab", buffering=0) if path else None
        self._pipe, self.descriptor = os.pipe()
        """The caller gives `descriptor` to the worker as its output, and then closes it."""
        os.set_blocking(self._pipe, False)
        self._tail, self._lock, self._is_closed = b"", threading.Lock(), False
        threading.Thread(target=self._follow, daemon=True).start()

    def redirect(self, path: Path | None) -> None:
        """Gives a log that has had no file one, for what is printed from now on."""
        self._copy()
        with self._lock:
            if path and not self._is_closed:
                self._file = path.open("ab", buffering=0)
            self._tail = b""

    def tail(self) -> str:
        """The end of what has been printed so far."""
        self._copy()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        self._copy()
        self._is_closed = True

    def _follow(self) -> None:
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        # A process that the worker started may keep the pipe open for ever.
        while self._copy():
            poll.poll(_POLL_MILLISECONDS)
        with self._lock:
            self._is_closed = True
            os.close(self._pipe)
            if self._file:
                self._file.close()

    def _copy(self) -> bool:
        """Returns whether more may come."""
        with self._lock:
            try:
                data = b"" if self._is_closed else os.read(self._pipe, _CHUNK_BYTES)
            except BlockingIOError:
                return True
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            with contextlib.suppress(OSError):  # The run checks for a full disk by itself.
                self._append(data)
            return bool(data)

    def _append(self, data: bytes) -> None:
        """Starts the file anew when it reaches our limit on its size, or the system's."""
        if not (self._file and data):
            return
        try:
            fits = os.fstat(self._file.fileno()).st_size + len(data) <= MAX_LOG_BYTES
            if fits and self._file.write(data) == len(data):
                return
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
        self._file.truncate(0)
        self._file.write(data)
