"""Knows which floating tensors hold whole numbers, whatever noise has been added to them.

Otherwise `(x.round() + 3).to(torch.int8)` would be cut to the integer below in every other witness,
and no quantiser with a zero point could be judged.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fuzzkern.oracle.operators import KEEPING_WHOLE, MAKING_WHOLE, is_float, mapped, name_of


class WholeNumbers:
    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()

    def snapped(self, func: Any, args: tuple, kwargs: dict) -> tuple:
        """The arguments, less their noise if `func` is about to cut them to integers."""
        if not self._storages:
            return args
        name = name_of(func)
        dtype = args[0].dtype if name == "copy" else name == "_to_copy" and kwargs.get("dtype")
        if not dtype or dtype.is_floating_point:
            return args
        return mapped(args, lambda x: x.round() if self._has(x) else x)

    def are_made_by(self, func: Any, args: tuple, kwargs: dict) -> bool:
        name = name_of(func)
        if name in MAKING_WHOLE:
            return not kwargs.get("decimals")
        if not (self._storages and name in KEEPING_WHOLE and any(map(self._has, args))):
            return False
        return all(self._has(own) or _is_whole(own) for own in (*args, *kwargs.values()))

    def note(self, result: Any, whole: bool) -> None:
        if not (whole or self._storages) or not _has_storage(result):
            return
        storage = result.untyped_storage()
        if not whole:
            self._storages.pop(storage, None)
        elif storage.nbytes() == result.nbytes:
            self._storages[storage] = True

    def _has(self, value: Any) -> bool:
        return _has_storage(value) and value.untyped_storage() in self._storages


def _has_storage(value: Any) -> bool:
    return is_float(value) and value.layout is torch.strided


def _is_whole(value: Any) -> bool:
    if isinstance(value, float):
        return value.is_integer()
    return not is_float(value) or not value.frac().any()
