"""Makes Ctrl-C end the command quietly while its modules are still being imported."""

from __future__ import annotations

import os
import signal

INTERRUPTED = 128 + signal.SIGINT
"""The exit code."""


class ExitOnInterrupt:
    """A context in which there is nothing to clean up.

    A KeyboardInterrupt would not do: the import machinery prints some, and wraps others.
    """

    def __enter__(self) -> None:
        self._is_active = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        try:
            if self._is_active:
                signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
        except ValueError:  # Only the main thread may, and only it is interrupted.
            self._is_active = False

    def __exit__(self, *_: object) -> None:
        if self._is_active:
            signal.signal(signal.SIGINT, signal.default_int_handler)
