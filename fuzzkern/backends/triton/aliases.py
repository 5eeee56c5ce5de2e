"""Hooks Triton in a process that has imported kernels already, as a test's process has."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any


@contextlib.contextmanager
def updating_aliases() -> Iterator[None]:
    """Each function of `triton.language` that the block replaces is replaced in all other modules.

    A name from `from triton.language.extra.libdevice import rsqrt` would keep the old one.
    """
    before = [
        (names, name, value)
        for names in _namespaces(language=True)
        for name, value in list(names.items())
        if type(value) is FunctionType
    ]
    yield
    replaced = {old: names[name] for names, name, old in before if names[name] is not old}
    for names in _namespaces(language=False) if replaced else ():
        for name, value in list(names.items()):
            if type(value) is FunctionType and value in replaced:
                names[name] = replaced[value]


def _namespaces(language: bool) -> list[dict[str, Any]]:
    modules = [(n, module) for n, module in list(sys.modules.items()) if type(module) is ModuleType]
    if language:
        return [vars(module) for name, module in modules if name.startswith("triton.language")]
    return [vars(module) for name, module in modules if name.partition(".")[0] != "triton"]
