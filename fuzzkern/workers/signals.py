"""Tells a signal that a kernel sends to its own process from one that comes from outside."""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable

STOP_SIGNALS = frozenset(
    (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
)
"""What people, schedulers and the system stop a process with. No faulty instruction raises one."""
SELF_SENT = "fuzzkern: this process sends a signal to itself"
"""In a worker's log, just before it does so."""


def install() -> None:
    """Makes a worker log the signals that it sends itself: an exit status names no sender."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or it would be an exception in the kernel.
    os.kill = _logged(os.kill, lambda pid, _: abs(pid) in (0, os.getpid()))
    os.killpg = _logged(os.killpg, lambda group, _: group in (0, os.getpgrp()))
    signal.raise_signal = _logged(signal.raise_signal, lambda _: True)
    signal.pthread_kill = _logged(signal.pthread_kill, lambda *_: True)


def _logged(send: Callable[..., None], is_to_self: Callable[..., bool]) -> Callable[..., None]:
    @functools.wraps(send)
    def logged(*arguments: int) -> None:
        if arguments[-1] in STOP_SIGNALS and is_to_self(*arguments):
            os.write(2, f"{SELF_SENT}\n".encode())
        send(*arguments)

    return logged
