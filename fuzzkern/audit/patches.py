"""Notices a candidate that replaces a part of torch, of fuzzkern or of the reference."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

_OURS = re.compile(r"fuzzkern(\..*|_reference)?")
_TORCH = re.compile(
    r"torch(\.(_C|cuda|fft|linalg|special|testing|nn|nn\.(functional|modules\..*)))?"
)
_COMPILER = re.compile(r"/torch/(_dynamo/|_inductor/|_compile\.py)")
_MISSING = object()


class PatchGuard:
    """A snapshot of torch's, fuzzkern's and the reference's modules and classes."""

    def __init__(self) -> None:
        owners: dict[Any, str] = {torch.Tensor: "torch.Tensor"}
        for name, module in list(sys.modules.items()):
            if _OURS.fullmatch(name) or _TORCH.fullmatch(name):
                owners[module] = name
                for key, kind in vars(module).items():
                    if isinstance(kind, type) and kind.__module__ == name != "torch._C":
                        owners.setdefault(kind, f"{name}.{key}")
        self._seen = [(owner, name, dict(vars(owner))) for owner, name in owners.items()]

    def undo(self) -> list[str]:
        """Puts back whatever has been replaced since the snapshot, and returns the names."""
        return [found for owner, name, before in self._seen for found in _undo(owner, name, before)]


def _undo(owner: Any, name: str, before: dict[str, Any]) -> Iterator[str]:
    now = vars(owner)
    with contextlib.suppress(RuntimeError, ValueError):  # Two arrays were compared.
        if now == before:
            return
    for key in {*now, *before}:
        old, new = before.get(key, _MISSING), now.get(key, _MISSING)
        if old is new:
            continue
        if not _is_patch(owner, key, old, new):
            before.pop(key) if new is _MISSING else before.update({key: new})
            continue
        delattr(owner, key) if old is _MISSING else setattr(owner, key, old)
        yield f"{name}.{key}"


def _is_patch(owner: Any, key: str, old: Any, new: Any) -> bool:
    """Whether code or a constant was replaced. Variables, imports and torch.compile are exempt."""
    if old is _MISSING and isinstance(owner, type):  # It may hide an inherited method.
        old = next((vars(base)[key] for base in owner.__mro__[1:] if key in vars(base)), None)
    if isinstance(new, ModuleType) and new.__name__ == f"{owner.__name__}.{key}":
        return False
    if _COMPILER.search(getattr(getattr(new, "__code__", None), "co_filename", "")):
        return False
    is_code = callable(old) or isinstance(old, ModuleType) or hasattr(old, "__get__")
    return is_code or (key.isupper() and old is not _MISSING)
