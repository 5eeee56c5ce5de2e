"""Runs a backward pass where training runs it: on a thread other than the caller's.

That thread has none of the caller's context variables or `threading.local` values, and Triton's
allocator is one of those. Autograd has such a thread for each GPU. On a CPU we supply it.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any], Any]


def as_in_training(differentiate: Callable[[], T], device: str) -> T:
    """Calls `differentiate`, which has to enter any dispatch mode itself."""
    if device != "cpu":
        with torch.autograd.set_multithreading_enabled(True):
            return differentiate()
    outcome: Future[T] = Future()
    _jobs().put((differentiate, outcome, sys.gettrace()))
    return outcome.result()


@functools.cache
def _jobs() -> SimpleQueue[_Job]:
    """One thread serves every call, so what a backward pass sets there stays set."""
    jobs: SimpleQueue[_Job] = SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), name="backward", daemon=True).start()
    return jobs


os.register_at_fork(after_in_child=_jobs.cache_clear)


def _serve(jobs: SimpleQueue[_Job]) -> None:
    torch.init_num_threads()
    while True:
        _run(*jobs.get())


def _run(function: Callable[[], Any], outcome: Future[Any], tracer: Any) -> None:
    sys.settrace(tracer)  # For coverage and debuggers.
    try:
        try:
            result = function()
        finally:
            sys.settrace(None)
        outcome.set_result(result)
    except BaseException as error:
        outcome.set_exception(error)
