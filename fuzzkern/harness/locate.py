"""Finds the file from which a worker can import a target that this process holds."""

from __future__ import annotations

import os
import sys
import traceback
from types import ModuleType

from fuzzkern.errors import UsageError
from fuzzkern.harness.sources import Source, resolve
from fuzzkern.harness.target import Target


def sources_of(target: Target | str | os.PathLike[str]) -> list[Source]:
    """Where workers load a Target or a `--target` value from. Raises UsageError if they cannot."""
    if isinstance(target, str | os.PathLike):
        return resolve(os.fspath(target))
    if not isinstance(target, Target):
        raise UsageError(f"{target!r} is not a target; decorate the kernel with @fk.target(...)")
    if not os.path.isfile(target.file):
        raise UsageError(f"{target.name} must be defined in a file, so that workers can import it")
    modules = [
        (os.path.realpath(file), vars(module))
        for module in list(sys.modules.values())
        if type(module) is ModuleType and isinstance(file := vars(module).get("__file__"), str)
        if file.endswith(".py")
    ]
    declared_in = os.path.realpath(target.file)
    # A function in one file may make targets that another file gives names to.
    holders = [file for file, names in modules if any(v is target for v in list(names.values()))]
    if not holders and any(file == declared_in for file, _ in modules):
        raise UsageError(
            f"{target.file}:{target.line}: the target {target.name!r} has no name at the top level"
            " of a file. It runs in worker processes, which import it from there, so move it out"
            " of the function, class or list that holds it"
        )
    file = declared_in if declared_in in holders or not holders else holders[0]
    return [Source(file, target.name)]


def refuse_while_loading(call: str) -> None:
    """Raises UsageError during a harness's import, or each worker would start more workers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "").rpartition(".")[2]
        if frame.f_code.co_name == "<module>" and module.startswith("fuzzkern_harness_"):
            raise UsageError(
                f'workers import this file, so put {call} under `if __name__ == "__main__":`'
            )
