"""Finds how many terms the longest sum in a reference has, from the operators that it runs."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuzzkern.runtime.modes import Meter
from fuzzkern.runtime.reference.convolution import quickest

Length = Callable[[Sequence[Any], Any], int]
_ADDITIONS = {"add", "sub", "addcmul", "addcdiv", "addmm", "addmv", "addr", "baddbmm", "lerp"}
_ENOUGH = 256
"""Longer sums are not told apart, which spares a long loop the cost of counting."""


class SumMeter(Meter):
    """A `Meter` that also keeps the most terms of one operator's reduction, or of a chain of
    additions such as a loop makes."""

    def __init__(self, device: str, allowance: float = math.inf) -> None:
        super().__init__(device, allowance)
        self.longest = 0
        self._chains: dict[int, int] = {}
        """By storage: the additions, one after another, that led to its values."""

    def _form(self, func: Any, args: Any) -> Any:
        return quickest(func, args)

    def _observe(self, func: Any, args: Any, result: Any) -> Any:
        if self.longest < _ENOUGH:
            self._note(func, args, result)
        return super()._observe(func, args, result)

    def _note(self, func: Any, args: Sequence[Any], result: Any) -> None:
        length, adds = _rule(func)
        if length and _floats([result]):
            self.longest = max(self.longest, length(args, result))
        chains = self._chains
        if adds is None or not (adds or chains) or not _is_dense(result):
            return
        chain = adds
        for value in args:
            if _is_dense(value):
                chain = max(chain, adds + chains.get(value.untyped_storage()._cdata, 0))
        chains[result.untyped_storage()._cdata] = chain
        if adds and chain >= self.longest and result.is_floating_point():
            self.longest = chain + 1


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


def _floats(values: Sequence[Any]) -> list[torch.Tensor]:
    flat = (v for value in values for v in (value if isinstance(value, tuple) else (value,)))
    return [v for v in flat if isinstance(v, torch.Tensor) and v.is_floating_point() and v.numel()]


def _inner_axis(args: Sequence[Any], result: Any) -> int:
    right = [value for value in args if isinstance(value, torch.Tensor)][-1]
    return right.shape[-2 if right.dim() > 1 else 0]


def _along_axis(args: Sequence[Any], result: Any) -> int:
    return args[0].shape[args[1]] if args[0].dim() else 1


def _filter_size(args: Sequence[Any], result: Any) -> int:
    return args[1].numel() // max(args[1].shape[0], 1)


def _keys_or_head_size(args: Sequence[Any], result: Any) -> int:
    return max(args[1].shape[-2:])


def _scattered(args: Sequence[Any], result: Any) -> int:
    """Every index may be the same."""
    source, index = args[3], args[2]
    return source.shape[args[1]] if source.dim() and index.numel() else 0


def _inputs_per_output(args: Sequence[Any], result: Any) -> int:
    given = args[0].numel() if isinstance(args[0], torch.Tensor) else 0
    return given // min(tensor.numel() for tensor in _floats([result]))


_LENGTHS: dict[str, Length] = {
    r"(add|b|badd|addb)?mm|(add)?mv|v?dot": _inner_axis,
    r"cumsum|cumprod|_?logcumsumexp|_(log_|safe_)?softmax": _along_axis,
    r"convolution": _filter_size,
    r"_scaled_dot_product_\w+": _keys_or_head_size,
    r"index_add|scatter_add": _scattered,
    r"\w*(sum|mean|var|std|norm|prod|loss|avg_pool|cross_entropy)\w*": _inputs_per_output,
}


@functools.cache
def _rule(func: Any) -> tuple[Length | None, int | None]:
    """How to find an operator's terms, and by how much it lengthens a chain (None for a view)."""
    name = func._opname.removesuffix("_") if func.namespace == "aten" else ""
    length = next((rule for names, rule in _LENGTHS.items() if re.fullmatch(names, name)), None)
    return length, None if func.is_view else int(name in _ADDITIONS)
