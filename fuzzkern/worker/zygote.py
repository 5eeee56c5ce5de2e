"""Imports torch and Triton once, and forks workers: a fresh one costs milliseconds, not seconds.

It never touches CUDA and never imports a harness, so that each fork is truly fresh.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import socket
import struct
import sys
import traceback

STATUS = struct.Struct("i")
"""A worker's status socket carries its process id, and later its exit code."""
_PR_SET_PDEATHSIG = 1


def main() -> None:
    """Its arguments are the control socket's descriptor and the device."""
    from fuzzkern.errors import UsageError
    from fuzzkern.execution.devices import prepare

    control = socket.socket(fileno=int(sys.argv[1]))
    try:
        device = prepare(sys.argv[2])
    except UsageError as error:
        control.send(f"!{error}".encode())
        return
    from fuzzkern.worker import serve

    serve.warm_up()
    gc.freeze()  # Or else each fork's first collection would copy every page.
    control.send(device.encode())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if os.fork() == 0:
            control.close()
            _watch_worker(device, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)  # Tearing torch down takes a second, and nothing here needs it.


def _watch_worker(device: str, status: int, channel: int, board: int, log: int) -> None:
    """Only a worker's parent can learn how it ended, so each has a small parent of its own."""
    from fuzzkern.worker import serve

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    _end_with_parent(signal.SIGTERM)
    if (worker := os.fork()) == 0:
        try:
            _end_with_parent(signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            os.setsid()
            os.close(status)
            os.dup2(log, 1)
            os.dup2(log, 2)
            serve.serve(device, channel, board)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    try:
        signal.signal(signal.SIGTERM, lambda *_: os.kill(worker, signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        os.close(channel)
        os.write(status, STATUS.pack(worker))
        code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)  # The compilers or helpers that it started.
        os.write(status, STATUS.pack(code))
    finally:
        os._exit(0)


def _end_with_parent(how: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
