"""A published path. The code is in `fuzzkern.backends.profiler`."""

from fuzzkern.backends.profiler import launch_features

__all__ = ["launch_features"]
