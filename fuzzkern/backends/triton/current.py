"""The trace that the hooks write to."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fuzzkern.model.trace import Trace

# Not thread-local: autograd runs a GPU's backward pass on a thread of its own.
_active: Trace | None = None


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Run Triton launches as `trace` asks, and record in it what they do."""
    global _active
    outer, _active = _active, trace
    try:
        yield
    finally:
        _active = outer
        flush(trace)


def flush(trace: Trace) -> None:
    """Bring `features` and `bad_access` up to date. After probed launches, this synchronises."""
    while trace.unread:
        trace.unread.pop()()


def is_tracing() -> bool:
    return _active is not None


def current_trace() -> Trace:
    """The active trace; outside `tracing`, one that limits nothing and that nobody reads."""
    return _active or Trace(max_steps=sys.maxsize)
