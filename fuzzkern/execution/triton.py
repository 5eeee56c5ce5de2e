"""A published path. The code is in `fuzzkern.backends.triton` and `fuzzkern.runtime.backend`."""

from fuzzkern.backends.triton import install
from fuzzkern.runtime.backend import flush, possible_features, tracing

__all__ = ["flush", "install", "possible_features", "tracing"]
