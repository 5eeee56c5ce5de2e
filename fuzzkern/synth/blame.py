"""Keeps exceptions in the audit's own code apart from those of the reference and the candidate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fuzzkern.errors import UsageError
from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.trace import Breach
from fuzzkern.oracle.gates import is_out_of_memory
from fuzzkern.runtime.kernel import is_lost

_MARK = "fuzzkern_raised_by_user"


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Marks what the block, or the decorated function, raises as the fault of an audited file."""
    try:
        yield
    except Exception as error:
        vars(error)[_MARK] = True
        raise


@contextlib.contextmanager
def audits_code(device: str = "cpu") -> Iterator[None]:
    """Turns an exception into an `OwnFailure`, unless it comes from `users_code` or the device."""
    try:
        yield
    except (UsageError, Breach):
        raise
    except Exception as error:
        if _MARK in vars(error) or is_out_of_memory(error) or is_lost(device):
            raise
        raise OwnFailure(f"{type(error).__name__}: {error}") from error
