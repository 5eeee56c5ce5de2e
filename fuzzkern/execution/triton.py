"""A published path. The code is in `fuzzkern.backends.triton`."""

from fuzzkern.backends.triton import flush, install, possible_features, tracing

__all__ = ["flush", "install", "possible_features", "tracing"]
