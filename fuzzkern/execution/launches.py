"""A published path. The code is in `fuzzkern.backends.profiler`."""

import contextlib
from collections.abc import Iterator

from fuzzkern.backends.profiler import PROFILER
from fuzzkern.model.trace import Trace


@contextlib.contextmanager
def launch_features(trace: Trace) -> Iterator[None]:
    """Adds features for the GPU kernels launched inside. Without CUPTI this does nothing."""
    try:
        with PROFILER.profiling(trace):
            yield
    finally:
        for launch in PROFILER.collect(trace):
            trace.record(launch)
