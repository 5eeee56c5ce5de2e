"""Runs a function in a copy of this process, which may crash, hang or patch what it likes."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

_PR_SET_PDEATHSIG = 1


class ForkDied(Exception):
    def __init__(self, code: int) -> None:
        self.signal = signal.Signals(-code) if code < 0 else None
        super().__init__(f"died of {self.signal.name}" if self.signal else f"exited with {code}")


def end_with_parent() -> None:
    """To be exact, with the parent's thread that started this process."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


class Fork:
    def __init__(self, function: Callable[[], Any], seconds: int) -> None:
        """Returns at once. The copy dies of SIGALRM after `seconds`."""
        self._answer, self._output = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.output = ""
        """What the copy printed, once it has ended."""
        self._pid = os.fork()
        if self._pid == 0:
            try:
                end_with_parent()
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                for stream in (1, 2):
                    os.dup2(self._output.fileno(), stream)
                self._answer.write(json.dumps(function()).encode())
                self._answer.flush()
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
            if code:
                raise ForkDied(code)
            self._answer.seek(0)
            return json.load(self._answer)
