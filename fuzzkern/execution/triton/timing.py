"""Keeping the time spent compiling off the hang clock."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

from fuzzkern.execution.triton.current import current_trace

_clock_stopped = False


def untimed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def paused(*args: Any, **kwargs: Any) -> Any:
        global _clock_stopped
        if _clock_stopped:
            return function(*args, **kwargs)
        trace = current_trace()
        trace.compiling(True)
        _clock_stopped, start = True, time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            _clock_stopped = False
            trace.compile_seconds += time.perf_counter() - start
            trace.compiling(False)

    return paused
