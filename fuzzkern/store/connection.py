"""Opens the SQLite file, in today's format."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.store import schema

_BUSY_SECONDS = 30
_WAL_BYTES = 2**22
_switching = threading.Lock()
"""SQLite does not wait for another connection that is switching to WAL mode."""


def for_writing(path: Path) -> sqlite3.Connection:
    """Creates or migrates the file."""
    connection = _connect(path)
    connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
    with _switching:
        if _format(connection, path) < schema.VERSION:
            connection.execute("PRAGMA journal_mode = WAL")
            _migrate(connection)
    return connection


def for_reading(path: Path) -> sqlite3.Connection:
    """Changes nothing: a missing file reads as empty, and an old one is migrated in memory."""
    memory = _connect(None)
    if path.exists():
        try:
            version = _format(connection := _connect(path), path)
        except sqlite3.OperationalError:
            # Reading a WAL database makes files beside it, which a read-only or full disk refuses.
            log = path.with_name(f"{path.name}-wal")
            if log.exists() and log.stat().st_size:
                raise
            version = _format(connection := _connect(path, "?immutable=1"), path)
        if version == schema.VERSION:
            memory.close()
            return connection
        with contextlib.closing(connection):
            connection.backup(memory)
    _migrate(memory)
    return memory


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection, mode: str = "IMMEDIATE") -> Iterator[None]:
    """All or nothing. Inside another, it is part of that one."""
    if connection.in_transaction:
        yield
        return
    connection.execute(f"BEGIN {mode}")
    with connection:
        yield


def now(timespec: str = "microseconds") -> str:
    return datetime.now(UTC).isoformat(timespec=timespec)


def _connect(path: Path | None, options: str = "") -> sqlite3.Connection:
    name = f"{path.absolute().as_uri()}{options}" if path else ":memory:"
    connection = sqlite3.connect(name, _BUSY_SECONDS, isolation_level=None, uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def _format(connection: sqlite3.Connection, path: Path) -> int:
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
