"""Opens the SQLite file: creates it, migrates it, and detects damage."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.store import schema

_BUSY_SECONDS = 30
_BUSY_STEP_MILLISECONDS = 50
"""Python handles no signal while SQLite waits, so a long wait is made of short ones."""
_SMALLEST_PAGE = 512
_WAL_BYTES = 2**22
_switching = threading.Lock()
"""Only one thread may create the file, or switch it to WAL mode."""


def for_writing(path: Path) -> sqlite3.Connection:
    """Creates or migrates the file. To create it, the caller holds a lock on the workdir."""
    with _switching:
        if not path.exists():
            _create(path.resolve())
        connection, version = _open(path)
        connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
        if version < schema.VERSION:
            connection.execute("PRAGMA journal_mode = WAL")
            _migrate(connection)
    return connection


def for_reading(path: Path) -> sqlite3.Connection:
    """Changes nothing: a missing file reads as empty, and an old one is migrated in memory."""
    memory = _connect(None)
    if path.exists():
        try:
            connection, version = _open(path)
        except sqlite3.OperationalError:
            # Reading a WAL database makes files beside it, which a read-only or full disk refuses.
            if _has_wal(path):
                raise
            connection, version = _open(path, "?immutable=1")
        if version == schema.VERSION:
            memory.close()
            return connection
        with contextlib.closing(connection):
            connection.backup(memory)
    _migrate(memory)
    return memory


@contextlib.contextmanager
def transaction(
    connection: sqlite3.Connection, mode: str = "IMMEDIATE", patience: float = _BUSY_SECONDS
) -> Iterator[None]:
    """Commits on success and rolls back on an error. A nested one joins the outer one.

    It waits up to `patience` seconds for another program's transaction to end: see `is_busy`.
    """
    if connection.in_transaction:
        yield
        return
    _begin(connection, mode, time.monotonic() + patience)
    with connection:
        yield


def is_busy(error: BaseException) -> bool:
    """Returns whether the error only means that another connection holds a lock."""
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def is_damage(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def now(timespec: str = "microseconds") -> str:
    return datetime.now(UTC).isoformat(timespec=timespec)


def _begin(connection: sqlite3.Connection, mode: str, deadline: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {_BUSY_STEP_MILLISECONDS}")
    try:
        while not connection.in_transaction:
            try:
                connection.execute(f"BEGIN {mode}")
            except sqlite3.OperationalError as error:
                if not is_busy(error) or time.monotonic() > deadline:
                    raise
    finally:
        connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")


def _create(path: Path) -> None:
    """Creates the file atomically, so that an empty one can only mean truncation."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    # SQLite would replay the log of a database that was removed into the new one.
    for file in (path, draft):
        for suffix in ("wal", "shm", "journal"):
            Path(f"{file}-{suffix}").unlink(missing_ok=True)
    with contextlib.closing(_connect(draft)) as connection:
        _migrate(connection)
        connection.execute("PRAGMA journal_mode = WAL")
    draft.replace(path)


def _open(path: Path, options: str = "") -> tuple[sqlite3.Connection, int]:
    """Returns a connection and the schema version. Raises UsageError if damaged or foreign."""
    # Before SQLite sees it: it takes an empty file for a new database, and deletes its log.
    if (size := path.stat().st_size) < _SMALLEST_PAGE:
        raise _damaged(path, f"it has only {size} bytes")
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(contextlib.closing(_connect(path, options)))
        try:
            version = _schema_version(connection, path)
            _require_every_page(connection, path)
        except sqlite3.DatabaseError as error:
            if is_damage(error):
                raise _damaged(path, error) from None
            raise
        on_failure.pop_all()
    return connection, version


def _require_every_page(connection: sqlite3.Connection, path: Path) -> None:
    """SQLite reads a page that has been cut off as zeros, and only some queries would notice."""
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    (expected,) = connection.execute(query).fetchone()
    has_wal = _has_wal(path)
    if (size := path.stat().st_size) >= expected:
        return
    # The newest pages are in the log alone.
    if not has_wal or connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
        raise _damaged(path, f"it has {size:,} of its {expected:,} bytes")


def _has_wal(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return Path(f"{path.resolve()}-wal").stat().st_size > 0
    return False


def _damaged(path: Path, how: object) -> UsageError:
    return UsageError(
        f"{path} is damaged or cut short: {how}; restore a backup, rebuild it with sqlite3's"
        " .recover, or move it away to start again from the corpus"
    )


def _connect(path: Path | None, options: str = "") -> sqlite3.Connection:
    name = f"{path.absolute().as_uri()}{options}" if path else ":memory:"
    connection = sqlite3.connect(name, _BUSY_SECONDS, isolation_level=None, uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def _schema_version(connection: sqlite3.Connection, path: Path) -> int:
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    version, objects = connection.execute(query).fetchone()
    if version > schema.VERSION:
        raise UsageError(
            f"{path} has format {version}, and this fuzzkern reads up to {schema.VERSION};"
            " upgrade fuzzkern"
        )
    if version <= 0 and objects:
        raise UsageError(f"{path} is a database, but not one of fuzzkern's")
    return version


def _migrate(connection: sqlite3.Connection) -> None:
    with transaction(connection):
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        for script in schema.MIGRATIONS[version:]:
            for statement in script.split(";"):
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {schema.VERSION}")
