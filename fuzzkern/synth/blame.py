"""Assigns blame for an exception where fuzzkern's code and a user's model call each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fuzzkern.errors import UsageError
from fuzzkern.model.blame import own_code
from fuzzkern.model.trace import Breach
from fuzzkern.oracle.gates import is_out_of_memory
from fuzzkern.runtime.kernel import is_lost

_MARK = "fuzzkern_raised_by_user"


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Marks what the block, or the decorated function, raises as the user's fault."""
    try:
        yield
    except Exception as error:
        vars(error)[_MARK] = True
        raise


@contextlib.contextmanager
def fuzzkerns_code(device: str = "cpu") -> Iterator[None]:
    """`own_code`, except that it passes on what `users_code` or the device has raised."""
    try:
        yield
    except Exception as error:
        is_users = isinstance(error, UsageError | Breach) or _MARK in vars(error)
        if is_users or is_out_of_memory(error) or is_lost(device):
            raise
        with own_code():
            raise
