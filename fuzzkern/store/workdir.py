"""The folder that holds everything that runs leave behind."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import math
import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from fuzzkern.errors import UsageError
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.store.connection import for_reading, for_writing
from fuzzkern.store.corpus_files import read_corpus
from fuzzkern.store.database import Database

_LEAST_FREE_BYTES = 2**24
_RESERVE_BYTES = 2**22


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exists(self) -> bool:
        return (self.path / "fuzzkern.db").is_file()

    def require(self) -> None:
        """Raises UsageError if there is no database, so that a mistyped path never looks clean."""
        if not self.exists:
            raise UsageError(f"{self.path} is not a workdir: it has no fuzzkern.db")

    def database(self, create: bool = False) -> Database:
        """Opens the database; with `create`, for writing. Otherwise a missing one reads empty."""
        file = self.path / "fuzzkern.db"
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"the workdir {self.path} is not a folder")
        return Database((for_writing if create else for_reading)(file), str(file))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the exclusive lock for a run or a merge. It is released if the process dies."""
        with contextlib.ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context((self.path / "lock").open("a+", errors="replace"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.database().close()  # One of a newer format is refused before anything else.
                self.require_room()
                held.callback(self.release_reserve)
                with (self.path / "reserve").open("wb") as reserve:
                    os.posix_fallocate(reserve.fileno(), 0, _RESERVE_BYTES)
                lock.truncate(0)
                print(f"process {os.getpid()} on {platform.node()}", end="", file=lock, flush=True)
            except BlockingIOError:
                lock.seek(0)
                raise UsageError(
                    f"another fuzzkern ({lock.read(100) or 'starting'}) is writing to {self.path};"
                    " wait, or use another --workdir"
                ) from None
            except OSError as error:
                raise self.cannot_write(error) from None
            yield

    def release_reserve(self) -> None:
        """Frees the space that was set aside for a run's last writes to a full disk."""
        with contextlib.suppress(OSError):
            (self.path / "reserve").unlink()

    def cannot_write(self, error: Exception) -> UsageError:
        cause = getattr(error, "strerror", None) or error
        return UsageError(
            f"cannot write to the workdir {self.path}: {cause}; what it holds is kept"
        )

    def require_room(self, cap: float = math.inf) -> None:
        """Raises UsageError if the disk is full, or if the workdir has outgrown `cap` bytes."""
        disk = shutil.disk_usage(self.path)
        if disk.total and disk.free < _LEAST_FREE_BYTES:
            raise self.cannot_write(OSError(f"the disk is full ({disk.free / 2**20:.1f} MB free)"))
        if cap < math.inf and (size := self.size()) > cap:
            problem = f"it takes {size / 2**30:.3g} GB, and --disk-gb is {cap / 2**30:.3g}"
            raise self.cannot_write(OSError(problem))

    def size(self) -> int:
        """Bytes of database, cases and logs."""
        total = 0
        patterns = ("fuzzkern.db*", "corpus/*/*", "suspects/*/*", "errors/*/*")
        for file in (*(f for pattern in patterns for f in self.path.glob(pattern)), *self.logs()):
            with contextlib.suppress(OSError):
                total += file.stat().st_size
        return total

    def log(self, target: str, role: str) -> Path:
        (folder := self.path / "logs").mkdir(exist_ok=True)
        return folder / f"{slug(target)}.{role}.log"

    def logs(self) -> list[Path]:
        return [*self.path.glob("logs/*.search*.log"), *self.path.glob("logs/*.replay.log")]

    def corpus(self, target: str, domain: Domain | None = None) -> tuple[list[Case], list[str]]:
        """The stored cases, and a complaint about each file that is not one, or does not fit."""
        return read_corpus(self._corpus_folder(target), domain)

    def add_to_corpus(self, target: str, case: str) -> bool:
        """Stores the case, and returns whether it was new."""
        (folder := self._corpus_folder(target)).mkdir(parents=True, exist_ok=True)
        file = folder / f"{_digest(case)}.json"
        if file.is_file() and file.read_bytes() == case.encode():
            return False
        (partial := folder / "partial").write_text(case)
        partial.replace(file)
        return True

    def remove_from_corpus(self, target: str, case: str) -> None:
        """Deletes the file that `add_to_corpus` wrote. Files that users added are left alone."""
        (self._corpus_folder(target) / f"{_digest(case)}.json").unlink(missing_ok=True)

    def kept_file(self, folder: str, target: str, case: str) -> Path:
        """Where to keep a case that is neither a finding nor a pass."""
        return self.path / folder / slug(target) / f"{_digest(case)}.json"

    def keep(self, file: Path, text: str) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def _corpus_folder(self, target: str) -> Path:
        return self.path / "corpus" / slug(target)


def slug(name: str) -> str:
    """A file name for any target name, and a different one for each."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{_digest(name)[:8]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
