"""One worker: waits for its messages while watching its time and memory."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from fuzzkern.engine.deaths import Death
from fuzzkern.engine.settings import Limits
from fuzzkern.errors import HarnessError
from fuzzkern.execution.clock import Phase
from fuzzkern.spec.sources import Source
from fuzzkern.worker.board import Board
from fuzzkern.worker.channel import Channel, Message
from fuzzkern.worker.zygote import STATUS

_POLL_SECONDS = 0.02
_OWN_WORK_SECONDS = 120
"""For the reference, or one witness, and for loading a harness."""
_COMPILE_SECONDS = 1200
_COMPILERS = {"ninja", "nvcc", "ptxas", "cicc", "cc1", "cc1plus", "clang", "ld", "cmake"}
MAX_LOG_BYTES = 2**22
_STUCK_SECONDS = 30.0
_WEAR_SECONDS = 5.0
"""What a worker holds between cases is the least that it held over this long."""
_MOST_LEAKED_HANDLES = 256


class Interrupted(Exception):
    """The caller no longer wants the answer."""


class Worker:
    def __init__(
        self, fork: Callable[[list[int]], None], source: Source, limits: Limits, log: Path | None
    ) -> None:
        """Returns at once. `load` waits for the harness."""
        self._source, self._limits = source, limits
        self._log = log.open("a+b") if log else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._log_start = self._log.seek(0, os.SEEK_END)
        self._status, their_status = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours, theirs = socket.socketpair()
        board = Board.create()
        self.board, self._channel = Board(board), Channel(ours.detach())
        with their_status, theirs:
            fork([their_status.fileno(), theirs.fileno(), board, self._log.fileno()])
        os.close(board)
        self._pid = 0
        self._pid = self._read_status()
        self.was_born = self._pid > 0
        self._code = None if self.was_born else self._pid
        self.is_worn = False
        """It has leaked enough to be replaced, before some innocent case is blamed for it."""
        self._first_held: tuple[int, int] | None = None
        self._least, self._window = math.inf, time.monotonic()
        self._baseline: int | None = None
        self._checked = 0.0
        with contextlib.suppress(psutil.Error, ValueError):
            self._process = psutil.Process(self._pid)

    def load(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        self.board.enter(Phase.COMPILING)
        source = self._source
        self.send("load", location=source.location, name=source.name, arch=self._limits.arch)
        try:
            self.receive(interrupted)
        except Death as death:
            if death.came_from_outside:
                raise
            raise HarnessError(f"{self._source}: while it loaded, {death}") from None
        self.board.enter(Phase.IDLE)
        self._baseline, self._window = self._resident(), time.monotonic()

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out why.
            self._channel.send(kind, **fields)

    def receive(
        self,
        interrupted: Callable[[], bool] = lambda: False,
        timeout: Callable[[], float] | None = None,
    ) -> Message:
        """Raises Death, Interrupted or HarnessError; the worker is then of no further use."""
        while True:
            if interrupted():
                raise Interrupted
            self._enforce(timeout() if timeout else self._limits.timeout)
            if self._channel.connection.poll(_POLL_SECONDS):
                try:
                    message = self._channel.receive()
                except EOFError:
                    raise self._death("ended") from None
                if message["kind"] == "broken":
                    raise HarnessError(message["message"])
                if message["kind"] == "failed":
                    raise self._death("failed", message["message"])
                return message
            if self._has_ended() and not self._channel.connection.poll():
                raise self._death("ended")  # A child of the worker still holds the socket.

    def drain(self) -> list[Message]:
        """Ends the worker, and returns what it had sent."""
        self._kill(signal.SIGKILL)
        self._wait()
        messages = []
        with contextlib.suppress(EOFError):
            while self._channel.connection.poll():
                messages.append(self._channel.receive())
        return messages

    def printed(self) -> str:
        """The end of its output."""
        start = max(self._log_start, os.fstat(self._log.fileno()).st_size - 2**15)
        return os.pread(self._log.fileno(), 2**15, start).decode(errors="replace")

    def close(self) -> None:
        self._kill(signal.SIGKILL)
        self._wait()
        for resource in (self._channel.connection, self._status, self._log):
            resource.close()

    def _enforce(self, timeout: float) -> None:
        if time.monotonic() - self._checked < _POLL_SECONDS:
            return
        self._checked = time.monotonic()
        if os.fstat(self._log.fileno()).st_size > MAX_LOG_BYTES:
            self._log_start = self._log.truncate(0)
        if self._baseline:
            if (resident := self._resident()) - self._baseline > self._limits.memory:
                raise self._death("memory", f"{self._limits.memory / 2**30:.3g} GB")
            self._note_wear(resident)
        phase = self.board.phase
        allowed = {
            Phase.KERNEL: timeout,
            Phase.OURS: max(_OWN_WORK_SECONDS, timeout),
            Phase.COMPILING: _COMPILE_SECONDS,
            Phase.PROBING: _COMPILE_SECONDS,
        }.get(phase, float("inf"))
        if self.board.elapsed < allowed / 2 or self.board.phase != phase:
            return
        if phase == Phase.KERNEL and self._is_compiling():
            self.board.restart()
        elif self.board.elapsed > allowed and not self._channel.connection.poll():
            raise self._death("timeout", f"{allowed:.3g} s")

    def _note_wear(self, resident: int) -> None:
        """Compares with the first reading, by which time libraries have loaded."""
        self._least = min(self._least, resident)
        if time.monotonic() - self._window < _WEAR_SECONDS or self.board.elapsed > _WEAR_SECONDS:
            return
        with contextlib.suppress(psutil.Error):
            held = int(self._least), self._process.num_fds() + self._process.num_threads()
            first = self._first_held = self._first_held or held
            self.is_worn = (
                held[0] - first[0] > self._limits.memory / 2
                or held[1] - first[1] > _MOST_LEAKED_HANDLES
            )
        self._least, self._window = math.inf, time.monotonic()

    def _resident(self) -> int:
        try:
            return self._process.memory_info().rss
        except (psutil.Error, AttributeError):
            return 0

    def _is_compiling(self) -> bool:
        """For compilers that no hook announces, such as that of `load_inline`."""
        try:
            return any(child.name() in _COMPILERS for child in self._process.children(True))
        except (psutil.Error, AttributeError):
            return False

    def _death(self, how: str, detail: str = "") -> Death:
        phase, case = self.board.phase, self.board.case
        if how == "timeout":
            self._kill(signal.SIGABRT)  # Python's fault handler logs where it was.
        if how in ("timeout", "ended"):
            self._has_ended(patience=1.0)
        self._kill(signal.SIGKILL)
        code = self._wait()
        return Death(how, detail, code, phase, case, self.printed())

    def _kill(self, how: signal.Signals) -> None:
        if not self._has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, how)

    def _has_ended(self, patience: float = 0.0) -> bool:
        if self._code is None:
            self._status.settimeout(patience)
            with contextlib.suppress(TimeoutError, BlockingIOError):
                self._code = self._read_status()
        return self._code is not None

    def _wait(self) -> int:
        # A process stuck in the GPU driver may never end.
        if not self._has_ended(patience=_STUCK_SECONDS) or self._code is None:
            self._code = -signal.SIGKILL
        return self._code

    def _read_status(self) -> int:
        try:
            data = self._status.recv(STATUS.size)
        except ConnectionError:
            data = b""
        if not data and self._pid > 0:  # Its parent was killed, and so cannot end its children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        return STATUS.unpack(data)[0] if data else -signal.SIGKILL
