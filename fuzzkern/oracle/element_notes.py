"""Attaches a number to each element of a tensor, and a label to the whole. Views share them."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

Label = TypeVar("Label")


class ElementNotes(Generic[Label]):
    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def get(self, value: Any) -> tuple[torch.Tensor, Label] | None:
        if not (self._by_storage and _is_strided(value)):
            return None
        dtype, numbers, label = self._by_storage.get(value.untyped_storage(), (None,) * 3)
        if dtype is not value.dtype:
            return None
        return numbers.as_strided(value.shape, value.stride(), value.storage_offset()), label

    def set(self, value: Any, numbers: torch.Tensor | None, label: Label) -> None:
        """None forgets the tensor, and so does a write to a part of it."""
        if not _is_strided(value) or (numbers is None and not self._by_storage):
            return
        storage = value.untyped_storage()
        if numbers is None or storage.nbytes() != value.nbytes:
            self._by_storage.pop(storage, None)
        else:
            laid_out = torch.empty_like(value, dtype=torch.float64).copy_(numbers)
            self._by_storage[storage] = value.dtype, laid_out, label


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
