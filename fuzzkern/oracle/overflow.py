"""Notices when a witness's intermediates come so near float32's maximum that a kernel overflows."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from fuzzkern.oracle.noise import FLOAT32
from fuzzkern.oracle.operators import finite_size, is_float, name_of

_NEAR_OVERFLOW = FLOAT32.largest / 4


class OverflowWatch:
    def __init__(self, enabled: bool, inputs: Collection[torch.Tensor]) -> None:
        """`inputs` is a live view of the witness's floating inputs."""
        self.enabled, self._inputs = enabled, inputs
        self._mask_value = 0.0
        self._peaks: dict[torch.device, list[torch.Tensor]] = {}
        """By device, since a reference on a GPU may compute its constants on the host."""

    def note(self, size: torch.Tensor) -> None:
        """Takes the absolute values of an intermediate."""
        if self.enabled and size.numel():
            if self._mask_value:
                size = size.masked_fill((size / self._mask_value - 1).abs() < 2.0**-6, 0)
            self._peaks.setdefault(size.device, []).append(size.max().double())

    def note_mask_value(self, func: Any, args: tuple) -> None:
        """Exempts an operator's constant such as `finfo(dtype).min`, which stands for infinity."""
        if name_of(func) == "lift_fresh" and is_float(args[0]) and args[0].numel() == 1:
            args = (args[0].item(),)
        for value in args:
            if type(value) is float and _NEAR_OVERFLOW < abs(value) <= FLOAT32.largest:
                inputs = (finite_size(x).max() for x in self._inputs if x.numel())
                if not self._mask_value and all(size < _NEAR_OVERFLOW for size in inputs):
                    self._mask_value = abs(value)

    def happened(self) -> bool:
        return any(torch.stack(peaks).max() > _NEAR_OVERFLOW for peaks in self._peaks.values())
