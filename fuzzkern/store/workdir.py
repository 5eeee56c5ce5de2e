"""The folder that holds everything that runs leave behind."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from fuzzkern.cases.case import Case
from fuzzkern.errors import UsageError
from fuzzkern.store.connection import for_reading, for_writing
from fuzzkern.store.database import Database


class Workdir:
    def __init__(self, path: Path) -> None:
        self.path = path

    def database(self, create: bool = False) -> Database:
        """Only `create` makes or migrates files, and is needed to write.

        Looking at a workdir that does not exist shows it empty.
        """
        file = self.path / "fuzzkern.db"
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"the workdir {self.path} is not a folder")
        return Database((for_writing if create else for_reading)(file), str(file))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Held by whoever writes findings. The system releases it if the holder dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("a")
        except OSError as error:
            raise UsageError(f"cannot write to the workdir {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"another fuzzkern is writing to {self.path}; wait, or use another --workdir"
                ) from None
            yield

    def log(self, target: str, role: str) -> Path:
        (folder := self.path / "logs").mkdir(exist_ok=True)
        return folder / f"{slug(target)}.{role}.log"

    def corpus(self, target: str) -> tuple[list[Case], list[str]]:
        """The stored cases, and a complaint about each file that is not one."""
        cases, complaints = [], []
        for file in sorted(self._corpus_folder(target).glob("*.json")):
            try:
                cases.append(Case.loads(file.read_bytes()))
            except (ValueError, OSError) as error:
                complaints.append(f"skipped the corpus entry {file}: {error}")
        return cases, complaints

    def add_to_corpus(self, target: str, case: str) -> None:
        (folder := self._corpus_folder(target)).mkdir(parents=True, exist_ok=True)
        partial = folder / "partial"
        partial.write_text(case)
        partial.replace(folder / f"{_digest(case)}.json")

    def _corpus_folder(self, target: str) -> Path:
        return self.path / "corpus" / slug(target)


def slug(name: str) -> str:
    """A file name for any target name, and a different one for each."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{_digest(name)[:8]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
