"""Errors that end a command with a short message instead of a traceback."""


class UsageError(Exception):
    """Wrong usage, or a workdir, device or file that cannot be used. Exit code 2."""


class HarnessError(UsageError):
    """A mistake in a harness. Exit code 2."""
