"""Moved to `fuzzkern.runtime.timing`."""

from fuzzkern.runtime.timing import untimed

__all__ = ["untimed"]
