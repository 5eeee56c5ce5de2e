"""A published path. The code is in `fuzzkern.model.trace`."""

from fuzzkern.model.trace import Trace

__all__ = ["Trace"]
