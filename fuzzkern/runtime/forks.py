"""Runs a function in a copy of this process, which may crash, hang or patch what it likes."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from typing import Any, TextIO

_PR_SET_PDEATHSIG = 1


class ForkDied(Exception):
    def __init__(self, code: int) -> None:
        self.code = code
        self.signal = signal.Signals(-code) if code < 0 else None
        super().__init__(f"died of {self.signal.name}" if self.signal else f"exited with {code}")


def end_with_parent(how: signal.Signals = signal.SIGKILL) -> None:
    """To be exact, with the parent's thread that started this process."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))


def _flush(streams: Iterable[TextIO]) -> None:
    for stream in streams:
        with contextlib.suppress(AttributeError, ValueError):  # It is None, or closed.
            stream.flush()


class Fork:
    def __init__(self, function: Callable[[], Any], seconds: int, capture: bool = True) -> None:
        """Returns at once. The copy dies of SIGALRM after `seconds`, unless that is 0.

        Without `capture`, it prints to this process's streams.
        """
        self._answer, self._output = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.output = ""
        """What the copy printed, once it has ended."""
        streams = () if capture else (sys.stdout, sys.stderr)
        _flush(streams)  # Or both processes would print what is buffered.
        self._pid = os.fork()
        if self._pid == 0:
            try:
                end_with_parent()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                for stream in (1, 2) if capture else ():
                    os.dup2(self._output.fileno(), stream)
                self._answer.write(json.dumps(function()).encode())
                self._answer.flush()
                _flush(streams)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def result(self) -> Any:
        """Waits for what the function returned, as JSON has it. Raises ForkDied."""
        with self._answer, self._output:
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._output.seek(0)
            self.output = self._output.read().decode(errors="replace")
            self._answer.seek(0)
            if code or not (answer := self._answer.read()):
                raise ForkDied(code)
            return json.loads(answer)
