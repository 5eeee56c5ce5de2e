"""Lets short runs of different targets use one workdir at once, as pytest-xdist's workers do.

Corpora and logs are each one target's, and SQLite orders the writes to the database.
"""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.store.workdir import Workdir, slug


@contextlib.contextmanager
def claimed(workdir: Workdir, target: str) -> Iterator[None]:
    """Locks one target's part of the workdir, waiting for it. Excludes `Workdir.locked`."""
    locks = workdir.path / "locks"
    with contextlib.ExitStack() as stack:
        try:
            locks.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock(workdir.path / "lock", fcntl.LOCK_SH | fcntl.LOCK_NB))
            stack.enter_context(_lock(locks / f"{slug(target)}.target", fcntl.LOCK_EX))
        except BlockingIOError:
            raise UsageError(
                f"another fuzzkern is writing to {workdir.path}; wait, or use another workdir"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write to the workdir {workdir.path}: {error.strerror}"
            ) from None
        with _lock(locks / "database", fcntl.LOCK_EX):  # Only one may create or migrate it.
            workdir.database(create=True).close()
        yield


@contextlib.contextmanager
def _lock(path: Path, how: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, how)
        yield
