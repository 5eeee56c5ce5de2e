"""One worker: waits for its messages while watching its time and memory."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from fuzzkern.errors import HarnessError, InternalError
from fuzzkern.harness.sources import Source
from fuzzkern.model.clock import Phase
from fuzzkern.runtime.channel import Channel, Message
from fuzzkern.workers.deaths import Death
from fuzzkern.workers.footprint import resident_bytes
from fuzzkern.workers.launcher import Interrupted, MachineTrouble
from fuzzkern.workers.logs import WorkerLog
from fuzzkern.workers.restarts import despite_kills
from fuzzkern.workers.settings import Limits
from fuzzkern.workers.shared_status import SharedStatus
from fuzzkern.workers.wear import Reading, Wear
from fuzzkern.workers.zygote import STATUS

_POLL_SECONDS = 0.02
_REFERENCE_SECONDS = 120
"""For the reference, or one witness, and for loading a harness."""
_LAST_REFERENCE_SECONDS = 10.0
"""For the reference once a time limit has passed, unless the kernel's timeout is longer."""
_LARGE_REFERENCE_SECONDS = 30
"""For a large case's reference on a CPU, since other processes wait for its memory meanwhile."""
_COMPILE_SECONDS = 1200
_COMPILERS = {"ninja", "nvcc", "ptxas", "cicc", "cc1", "cc1plus", "clang", "ld", "cmake"}
_DEVICE_FAILURE = re.compile(r"CUDA (driver |unknown )?(error|init|out of memory)|No CUDA GPUs")
_STUCK_SECONDS = 30.0
_WEAR_SECONDS = 5.0
"""The least memory that a worker holds over this long counts as what it holds between cases."""


def start_failure(death: Death, harness_message: str) -> Exception:
    """The error to raise for a worker that ended before its search, by who is at fault."""
    if death.how != "failed":
        return HarnessError(harness_message)
    if line := next(filter(_DEVICE_FAILURE.search, reversed(death.detail.splitlines())), None):
        return MachineTrouble(f"a worker cannot use it: {line.strip()}")
    return InternalError(death.detail, death.case.decode())


class Worker:
    def __init__(
        self, fork: Callable[[list[int]], None], source: Source, limits: Limits, log: Path | None
    ) -> None:
        """Forks the worker. `load` then waits for the harness."""
        self._fork, self._source, self._limits, self._log_path = fork, source, limits, log
        self._reference_seconds: float = _REFERENCE_SECONDS
        self.is_worn = False
        """Whether it holds so much memory that it must be replaced, lest a case be blamed."""
        self.wear: Wear | None = None
        """How it has grown since it loaded the harness."""
        self._least, self._window = math.inf, time.monotonic()
        self._checked = 0.0
        self._start()

    def _start(self) -> None:
        self._log = WorkerLog(self._log_path)
        self._exit_socket, their_exit = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours, theirs = socket.socketpair()
        shared = SharedStatus.create()
        self.status, self._channel = SharedStatus(shared), Channel(ours.detach())
        try:
            with their_exit, theirs:
                self._fork([their_exit.fileno(), theirs.fileno(), shared, self._log.descriptor])
        finally:
            os.close(shared)
            os.close(self._log.descriptor)
        self._pid = 0
        self._pid = self._read_exit_socket()
        self.has_started = self._pid > 0
        self._code = None if self.has_started else self._pid
        with contextlib.suppress(psutil.Error, ValueError):
            self._process = psutil.Process(self._pid)

    def assign(self, source: Source, limits: Limits, log: Path | None) -> None:
        """Gives a worker that has stood by, with no log file, its work. Call it before `load`."""
        self._source, self._limits, self._log_path = source, limits, log
        self._log.redirect(log)

    def load(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Waits until the harness is loaded. A process killed from outside is started again."""

        def attempt() -> None:
            if self._has_ended():
                self.close()
                self._start()
            self.status.enter(Phase.COMPILING)
            source, limits = self._source, self._limits
            place = {"location": source.location, "name": source.name}
            uses = {"uses_device": limits.uses_device, "large": limits.large}
            self.send("load", **place, arch=limits.arch, **uses)
            self.receive(interrupted)

        try:
            despite_kills(attempt, interrupted)
        except Death as death:
            raise start_failure(death, f"{self._source}: while it loaded, {death}") from None
        self.status.enter(Phase.IDLE)
        self.wear = Wear(resident_bytes(self._pid), self._limits.memory)
        self._window = time.monotonic()

    def limit_reference(self, seconds: float) -> None:
        """Sets the reference's timeout, clamped to its least and greatest value."""
        self._reference_seconds = min(max(seconds, _LAST_REFERENCE_SECONDS), _REFERENCE_SECONDS)

    def await_reference(self) -> None:
        """Before a search is cut off: raises Death if it is stuck outside the kernel."""
        allowed, started = max(_LAST_REFERENCE_SECONDS, self._limits.timeout), time.monotonic()
        while self.status.phase == Phase.OURS and not self._has_ended():
            waited, elapsed = time.monotonic() - started, self.status.elapsed
            if elapsed < waited:  # It has gone on to something else.
                return
            if elapsed > allowed:
                raise self._death("timeout", f"{elapsed:.3g} s")
            time.sleep(_POLL_SECONDS / 4)

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out why.
            self._channel.send(kind, **fields)

    def receive(
        self,
        interrupted: Callable[[], bool] = lambda: False,
        timeout: Callable[[], float] | None = None,
    ) -> Message:
        """The next message. After Death, Interrupted or HarnessError the worker is of no use."""
        while True:
            if interrupted():
                raise Interrupted
            self._enforce_limits(timeout() if timeout else self._limits.timeout)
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
        """The end of what the worker has printed."""
        return self._log.tail()

    def close(self) -> None:
        self._kill(signal.SIGKILL)
        self._wait()
        for resource in (self._channel.connection, self._exit_socket, self._log):
            resource.close()

    def _enforce_limits(self, timeout: float) -> None:
        if time.monotonic() - self._checked < _POLL_SECONDS:
            return
        self._checked = time.monotonic()
        large = self.status.allowed_memory
        if self.wear and (resident := resident_bytes(self._pid)):
            large = large or self.status.allowed_memory  # The case may have begun meanwhile.
            limit = large if large and self._limits.large else max(large, self._limits.memory)
            if resident - self.wear.baseline > limit:
                raise self._death("memory", f"{limit / 2**30:.3g} GB")
            if not large:
                self._sample_growth(self.wear, resident)
        phase = self.status.phase
        allowed = {
            Phase.KERNEL: timeout,
            Phase.OURS: max(
                _LARGE_REFERENCE_SECONDS if large else self._reference_seconds, timeout
            ),
            Phase.COMPILING: _COMPILE_SECONDS,
            Phase.PROBING: _COMPILE_SECONDS,
        }.get(phase, float("inf"))
        if self.status.elapsed < allowed / 2 or self.status.phase != phase:
            return
        if phase == Phase.KERNEL and self._is_compiling():
            self.status.restart()
        elif self.status.elapsed > allowed and not self._channel.connection.poll():
            raise self._death("timeout", f"{allowed:.3g} s")

    def _sample_growth(self, wear: Wear, resident: int) -> None:
        code = self.status.code_bytes
        self._least = min(self._least, resident - code)
        if time.monotonic() - self._window < _WEAR_SECONDS or self.status.elapsed > _WEAR_SECONDS:
            return
        with contextlib.suppress(psutil.Error):
            handles = self._process.num_fds() + self._process.num_threads()
            wear.add(Reading(int(self._least) + code, code, handles))
            self.is_worn = bool(wear.reason)
        self._least, self._window = math.inf, time.monotonic()

    def _is_compiling(self) -> bool:
        """Whether a compiler runs below it. No hook announces some, such as `load_inline`'s."""
        try:
            return any(child.name() in _COMPILERS for child in self._process.children(True))
        except (psutil.Error, AttributeError):
            return False

    def _death(self, how: str, detail: str = "") -> Death:
        phase, case = self.status.phase, self.status.case
        if how == "timeout":
            self._kill(signal.SIGABRT)  # Python's fault handler logs where it was.
        if how in ("timeout", "ended"):
            self._has_ended(seconds=1.0)
        self._kill(signal.SIGKILL)
        code = self._wait()
        return Death(how, detail, code, phase, case, self.printed())

    def _kill(self, how: signal.Signals) -> None:
        if not self._has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, how)

    def _has_ended(self, seconds: float = 0.0) -> bool:
        if self._code is None:
            self._exit_socket.settimeout(seconds)
            with contextlib.suppress(TimeoutError, BlockingIOError):
                self._code = self._read_exit_socket()
        return self._code is not None

    def _wait(self) -> int:
        # A process stuck in the GPU driver may never end.
        if not self._has_ended(seconds=_STUCK_SECONDS) or self._code is None:
            self._code = -signal.SIGKILL
        return self._code

    def _read_exit_socket(self) -> int:
        try:
            data = self._exit_socket.recv(STATUS.size)
        except ConnectionError:
            data = b""
        if not data and self._pid > 0:  # Its parent was killed, and so cannot end its children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        return STATUS.unpack(data)[0] if data else -signal.SIGKILL
