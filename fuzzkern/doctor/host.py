"""`doctor`'s checks of the host: packages, compiler, atheris, workdir, database, disk and cache."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

import fuzzkern
from fuzzkern.store import schema
from fuzzkern.store.connection import is_damage
from fuzzkern.workers.cache import managed_cache

Status = Literal["ok", "warn", "fail"]
OLDEST = {"numpy": (1, 26), "torch": (2, 10), "triton": (3, 6)}
_NEWEST_TRITON = (3, 9)
_LEAST_FREE, _AMPLE_FREE = 2**29, 5 * 2**30
"""Ample holds a full cache, with room for a night's logs and corpus."""
_NETWORKED = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs")
_PATIENCE_SECONDS = 120
_FUZZ_ONCE = """
import os, sys
os.chdir(sys.argv[1])
sys.path[:0] = sys.argv[2:]
from fuzzkern.workers.search.engines import DefaultEngine, engine_environment
said = f"works {engine_environment().get('engine_note', '')}".encode()
DefaultEngine([]).run(1, 8, lambda data: os.write(1, said) and os._exit(0), lambda data, _: data)
"""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    advice: str = ""
    """What to do about a failure or a warning."""


def versions() -> Check:
    found = {name: _version(name) for name in OLDEST}
    listed = {"fuzzkern": fuzzkern.__version__, "Python": platform.python_version(), **found}
    detail = ", ".join(f"{name} {version or 'missing'}" for name, version in listed.items())
    numbers = {n: tuple(map(int, re.findall(r"\d+", version)[:2])) for n, version in found.items()}
    stale = [n for n, version in found.items() if not version or () < numbers[n] < OLDEST[n]]
    if stale:
        wanted = " ".join("'{}>={}.{}'".format(name, *OLDEST[name]) for name in stale)
        return Check("versions", "fail", detail, f"pip install {wanted}")
    if numbers["triton"] > _NEWEST_TRITON:
        advice = "this Triton is untried; if a check below fails, pip install 'triton=={}.{}.*'"
        return Check("versions", "warn", detail, advice.format(*_NEWEST_TRITON))
    return Check("versions", "ok", detail)


def atheris() -> Check:
    with tempfile.TemporaryDirectory(prefix="fuzzkern-") as folder:  # For libFuzzer's crash file.
        paths = map(os.path.abspath, sys.path)
        said, complaint = _run([sys.executable, "-P", "-c", _FUZZ_ONCE, folder, *paths])
    works, _, note = said.partition(" ")
    if works == "works" and not note:
        detail = f"atheris {_version('atheris')}: libFuzzer runs, and Python branches are reported"
        return Check("atheris", "ok", detail)
    advice = "pip install --force-reinstall 'atheris>=3.0,<3.2'"
    if works == "works":
        if platform.machine() != "x86_64" or sys.version_info >= (3, 15):
            advice = "nothing is needed: atheris has wheels only for x86-64, up to Python 3.14"
        return Check("atheris", "warn", note, advice)
    return Check("atheris", "fail", complaint or "libFuzzer ran no input", advice)


def compiler(needed: bool) -> Check:
    """Checks the C compiler, with which Triton builds an extension before a launch on a GPU."""
    status: Status = "fail" if needed else "warn"
    why = "" if needed else " (only a GPU needs it)"
    command = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not command:
        return Check("C compiler", status, f"none on PATH{why}", "install gcc, or set CC")
    headers = sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory(prefix="fuzzkern-") as folder:
        (source := Path(folder, "empty.c")).write_text("#include <Python.h>\n")
        built = Path(folder, "empty.so")
        _, complaint = _run([command, "-shared", "-fPIC", f"-I{headers}", source, "-o", built])
        if built.exists():
            return Check("C compiler", "ok", f"{command} builds a Python extension")
    advice = "install gcc and Python's headers (python3-dev), or set CC to a working compiler"
    return Check("C compiler", status, f"{command}: {complaint or 'it built nothing'}{why}", advice)


def workdir(path: Path) -> Check:
    if complaint := _unwritable(path):
        advice = "mend its permissions, or give another --workdir"
        return Check("workdir", "fail", complaint, advice)
    if (kind := _file_system(path)).startswith(_NETWORKED):
        advice = "SQLite needs a local disk: give each box its own workdir, and merge them"
        return Check("workdir", "warn", f"{path} is on {kind}", advice)
    return Check("workdir", "ok", f"{path} {'is writable' if path.exists() else 'can be made'}")


def database(file: Path) -> Check:
    """Checks the database's integrity and version, without migrating it."""
    if not os.path.exists(file):
        return Check("database", "ok", "none yet")
    rescue = f"copy {file} aside; restore a backup, or rebuild it with sqlite3's .recover"
    if (size := os.path.getsize(file)) < 512:  # SQLite would take it for a new one.
        return Check("database", "fail", f"{file} is cut short, to {size} bytes", rescue)
    try:
        connection = sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, timeout=30)
        with contextlib.closing(connection):
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
            (integrity,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.Error as error:
        advice = rescue if is_damage(error) else "run as a user who may write to the workdir"
        return Check("database", "fail", f"{file}: {error}", advice)
    if integrity != "ok":
        return Check("database", "fail", f"{file} is damaged: {integrity}", rescue)
    if version > schema.VERSION:
        detail = f"format {version}, and this fuzzkern reads up to {schema.VERSION}"
        return Check("database", "fail", detail, "upgrade fuzzkern")
    if tables and not version:
        return Check("database", "fail", f"{file} is not fuzzkern's", "give another --workdir")
    older = f"; it becomes format {schema.VERSION} when next used" * (version < schema.VERSION)
    return Check("database", "ok", f"format {version}, intact{older}")


def disk(path: Path) -> Check:
    """Checks the free space on the fullest of the disks that a run writes to."""
    folders = map(_nearest, (path, _cache_folder(), Path(tempfile.gettempdir())))
    free, folder = min((shutil.disk_usage(folder).free, str(folder)) for folder in folders)
    detail = f"{free / 2**30:.1f} GB free in {folder}"
    if free >= _AMPLE_FREE:
        return Check("disk", "ok", detail)
    advice = "free some space, or move the workdir, XDG_CACHE_HOME or TMPDIR to another disk"
    return Check("disk", "fail" if free < _LEAST_FREE else "warn", detail, advice)


def cache() -> Check:
    folder = _cache_folder()
    advice = f"set {'XDG_CACHE_HOME' if managed_cache() else 'TRITON_CACHE_DIR'} to another folder"
    if complaint := _unwritable(folder):
        return Check("cache", "fail", complaint, advice)
    if os.statvfs(_nearest(folder)).f_flag & os.ST_NOEXEC:
        detail = f"{folder} is mounted noexec, and Triton loads libraries from it"
        return Check("cache", "fail", detail, advice)
    kept = "trimmed by each run" if managed_cache() else "yours to trim, as TRITON_CACHE_DIR is set"
    return Check("cache", "ok", f"{folder}, {kept}")


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # torch's own builds of Triton go by other names.
        return "of unknown version" if importlib.util.find_spec(name) else ""


def _run(command: list[str | Path]) -> tuple[str, str]:
    """Runs the command, and returns its output and the first line that reports an error."""
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error)
    errors = re.findall(r"^\S.*(?:error|Error):.*", done.stderr + done.stdout, re.MULTILINE)
    return done.stdout, errors[0] if errors else f"status {done.returncode}" * bool(done.returncode)


def _cache_folder() -> Path:
    return managed_cache() or Path(os.environ["TRITON_CACHE_DIR"])


def _nearest(path: Path) -> Path:
    """Returns the path or its nearest existing parent, since checking must create nothing."""
    path = path.absolute()
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def _unwritable(path: Path) -> str:
    try:
        with tempfile.TemporaryFile(dir=_nearest(path), buffering=0) as file:
            file.write(b"fuzzkern")
    except OSError as error:
        return f"cannot write to {path}: {error.strerror}"
    return ""


def _file_system(path: Path) -> str:
    real, partitions = _nearest(path).resolve(), psutil.disk_partitions(all=True)
    mounts = [mount for mount in partitions if real.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
