"""Moved to `fuzzkern.runtime.backend`."""

from fuzzkern.runtime.backend import current_trace, flush, is_tracing, tracing

__all__ = ["current_trace", "flush", "is_tracing", "tracing"]
