"""Takes the PTX out of a compiled library, and finds a kernel in it."""

from __future__ import annotations

import itertools
import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

from fuzzkern.backends.cuda import cache
from fuzzkern.backends.ptx import tools

_INDEX = "index.json"
_VERSION = re.compile(r"^\s*\.version\s", re.M)
_OPTIONS = re.compile(r"ptxasOptions = (.*)")
_TARGET = re.compile(r"^\s*\.target\s+sm_(\d+)(\w*)", re.M)
_ENTRY = re.compile(r"^((?:\.\w+\s+)*)\.entry\s+([\w$]+)", re.M)


class PtxFile(NamedTuple):
    """The PTX of one source file, for one architecture."""

    path: str
    architecture: int
    is_specific: bool
    """It is for `sm_90a`, say, and not for plain `sm_90`."""
    entries: list[str]


class NoPtx(Exception):
    """The message says why, in words for `status`."""


def ptx_modules(library: str | Path) -> list[PtxFile]:
    """Extracts a library's PTX into the cache, unless it is there. Raises `ToolError`."""
    status = os.stat(library)
    identity = os.path.realpath(library), status.st_size, status.st_mtime_ns, status.st_ino
    with cache.locked(folder := cache.folder_for("ptx", *identity)):
        if not (folder / _INDEX).exists():
            index = [
                _stored(folder / f"{n}.ptx", text) for n, text in enumerate(_dump(identity[0]))
            ]
            cache.write_whole(folder / _INDEX, json.dumps(index))
        rows = json.loads((folder / _INDEX).read_text())
    return [PtxFile(str(folder / name), *rest) for name, *rest in rows]


def ptx_of(library: str, symbol: str, architecture: int) -> str:
    """Returns the file with the PTX from which a kernel's machine code was made."""
    return chosen(ptx_modules(library), Path(library).name, symbol, architecture)


def chosen(files: Sequence[PtxFile], name: str, symbol: str, architecture: int) -> str:
    """Returns the one that has the kernel. `name` is that of their library.

    PTX for another architecture will not do, since `__CUDA_ARCH__` may choose other code.
    """
    if not (holding := [file for file in files if symbol in file.entries]):
        raise NoPtx(f"{name} holds no PTX for it ({_how_to_get_ptx(architecture)})")
    if not (fitting := [file for file in holding if file.architecture == architecture]):
        raise NoPtx(f"{name} holds no PTX for compute_{architecture}")
    fitting = [file for file in fitting if file.is_specific] or fitting
    if len(fitting) > 1 and len({instructions_of(file.path, symbol) for file in fitting}) > 1:
        raise NoPtx(f"{name} holds several kernels of that name")
    return fitting[0].path


def _how_to_get_ptx(architecture: int) -> str:
    """The driver does not tell `compute_90a` from `compute_90`, and only some have both."""
    virtual = f"compute_{architecture}"
    specific = f", or {virtual}a for sm_{architecture}a" if architecture >= 90 else ""
    return (
        f"rebuild it with nvcc's -gencode=arch={virtual},code={virtual}{specific};"
        " in a torch extension, +PTX in TORCH_CUDA_ARCH_LIST does that"
    )


def ptxas_options(ptx: str) -> list[str]:
    """Those with which its library was built. They are kept in a comment that ends the file."""
    found = _OPTIONS.search(ptx.rstrip().rpartition("\n")[2])
    return found[1].split() if found else []


def _dump(library: str) -> Iterator[str]:
    """Yields one module at a time, since a large library's PTX takes gigabytes in all.

    Not by `--extract-ptx`, which gives sources of one name in different folders a single file.
    """
    command = [str(tools.find("cuobjdump")), "--dump-ptx", library]
    with subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, errors="replace") as process:
        assert process.stdout
        text = ""
        for _, lines in itertools.groupby(process.stdout, lambda line: line.startswith("Fatbin ")):
            if found := _VERSION.search(text := "".join(lines)):
                options = _OPTIONS.search(text, 0, found.start())
                yield text[found.start() :] + (f"\n// {options[0]}\n" if options else "")
    if process.returncode and "does not contain device code" not in text:
        last = text.strip().rpartition("\n")[2]
        raise tools.ToolError(f"cuobjdump ended with status {process.returncode}: {last}")


def _stored(path: Path, text: str) -> PtxFile:
    path.write_text(text, errors="replace")
    number, suffix = target.groups() if (target := _TARGET.search(text)) else ("0", "")
    return PtxFile(path.name, int(number), bool(suffix), [m[2] for m in _ENTRY.finditer(text)])


def instructions_of(path: str, symbol: str) -> str:
    """The kernel's instructions, without the numbers that differ between copies of a template."""
    text = Path(path).read_text(errors="replace")
    start = found.start() if (found := re.search(rf"entry\s+{re.escape(symbol)}\s*\(", text)) else 0
    following = re.compile(r"^(\.\w+\s+)*\.(entry|func|file|section)\b", re.M).search(text, start)
    body = text[start : following.start() if following else None]
    return "".join(re.sub(r"\.loc\s.*|//.*|(\$L__\D+|__local_depot)\d+", "", body).split())
