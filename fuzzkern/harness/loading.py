"""Imports a harness, and turns whatever goes wrong into file, line and cause."""

from __future__ import annotations

import importlib.util
import itertools
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from fuzzkern.errors import HarnessError
from fuzzkern.harness.sources import Source, entry_points
from fuzzkern.harness.target import Target
from fuzzkern.model.names import unknown

_PACKAGE = Path(__file__).resolve().parent.parent
_LIBRARIES = ("torch", "triton", "numpy", "atheris")


def load(source: Source) -> list[Target]:
    """The targets at `source`, in the order of their definition."""
    path = source.path
    try:
        loaded = _import_file(path) if path else entry_points()[source.location].load()
    except (Exception, SystemExit) as error:
        raise HarnessError(describe(error, path or source.location)) from error
    members = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
    targets = list(dict.fromkeys(member for member in members if isinstance(member, Target)))
    by_name = {target.name: target for target in targets}
    for target in targets:
        if by_name[target.name] is not target:
            raise HarnessError(
                f"{target.file}:{target.line}: two targets are named {target.name!r}"
            )
    if source.name is None:
        return targets
    found = by_name.get(source.name) or getattr(loaded, source.name, None)
    if not isinstance(found, Target):
        raise HarnessError(f"{source.location}: {unknown('target', source.name, by_name)}")
    return [found]


def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # A file inside a package, as a test often is, may import from it.
    packages = list(itertools.takewhile(_is_package, path.parents))
    if packages and str(packages[-1].parent) not in sys.path:
        sys.path.insert(1, str(packages[-1].parent))
    # A private name, so that a harness called triton.py or random.py shadows nothing loaded.
    name = f"fuzzkern_harness_{path.stem.replace('.', '_')}"
    name = ".".join([*(package.name for package in reversed(packages)), name])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Compiled from source every time: cached bytecode misses an edit made within a second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def describe(error: BaseException, fallback: object) -> str:
    """`file:line: cause`, at the deepest frame in the user's code."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    frame = user_frame(error)
    place = f"{frame.filename}:{frame.lineno}" if frame else fallback
    cause = error if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
    return f"{place}: {cause}"


def user_frame(error: BaseException) -> traceback.FrameSummary | None:
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame for frame in reversed(frames) if is_user_code(frame.filename)), None)


def is_user_code(filename: str) -> bool:
    """Whether a file is the user's code, and not Python's, torch's, Triton's or the fuzzer's."""
    path = Path(filename)
    if not path.is_absolute():
        return False
    if path.is_relative_to(_PACKAGE):
        return path.relative_to(_PACKAGE).parts[0] in ("glr", "harnesses")
    for installed in ("site-packages", "dist-packages"):
        if installed in path.parts[:-1]:
            return path.parts[path.parts.index(installed) + 1] not in _LIBRARIES
    if any(path.is_relative_to(folder) for folder in _library_folders()):
        return False
    return not path.is_relative_to(sysconfig.get_path("stdlib"))


def _library_folders() -> list[Path]:
    """Where those libraries were imported from, which may be outside site-packages."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    return [Path(file).parent for file in files if file]
