"""Keeps exceptions in fuzzkern's own code apart from those of a kernel or a reference."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fuzzkern.errors import UsageError


class OwnFailure(BaseException):
    """fuzzkern's code raised inside a call of the user's, in a dispatch mode or a hook.

    Not an `Exception`, so that the user's own `except Exception` cannot swallow it. Its cause is
    the original error. It ends a run with exit code 70.
    """


class ReferenceRaised(Exception):
    """The reference itself raised, which makes the case invalid. Its cause is that error."""


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Turns an exception in the block, or in the decorated function, into an `OwnFailure`."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise OwnFailure(f"{type(error).__name__}: {error}") from error
