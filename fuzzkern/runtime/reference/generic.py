"""Stops a run on plain float64 inputs as soon as the reference proves to depend on dtypes.

Most references do not, and for those the plain run is the same as a widened one, and faster.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fuzzkern.runtime.reference.boundary import EXPORTS
from fuzzkern.runtime.reference.dispatch import Dispatch, ReferenceMode
from fuzzkern.runtime.reference.widening import REAL, WIDER, is_metadata

_DTYPE_READS = {
    torch.Tensor.dtype.__get__,  # type: ignore[attr-defined]
    torch.Tensor.itemsize.__get__,  # type: ignore[attr-defined]
    torch.Tensor.element_size,
    torch.Tensor.type,
    torch.Tensor.type_as,
    torch.result_type,
}
_WATCHED = {*EXPORTS, *_DTYPE_READS, torch.Tensor.to, torch.Tensor.view, torch.Tensor.double}
_RECURRENT = vars(torch.nn.modules.rnn)
"""These modules read dtypes only to check that they agree, and to make a state of zeros."""


class NotGeneric(BaseException):
    """Not an `Exception`, so that the reference's own `except Exception` cannot swallow it."""


class OperatorWatch(ReferenceMode):
    """Watches for a narrow result. With `mixed` dtypes, a write in place may be a cast too."""

    def __init__(self, run: Dispatch, mixed: bool) -> None:
        super().__init__()
        self._run, self.mixed = run, mixed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.mixed and func._schema.is_mutable:
            raise NotGeneric
        result = self._run(func, types, args, kwargs)
        if getattr(result, "dtype", None) in WIDER:
            raise NotGeneric
        return result


class FunctionWatch(TorchFunctionMode):
    """Watches for what float64 hides from `OperatorWatch`."""

    def __init__(self, dtype_reads: bool) -> None:
        super().__init__()
        self._dtype_reads = dtype_reads

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WATCHED and self._depends(func, args, kwargs):
            if func not in _DTYPE_READS or sys._getframe(1).f_globals is not _RECURRENT:
                raise NotGeneric
        if torch._C._is_any_autocast_enabled():
            raise NotGeneric
        return func(*args, **kwargs)

    def _depends(self, func: Any, args: tuple, kwargs: dict) -> bool:
        values = (*args, *kwargs.values())
        floats = any(isinstance(value, torch.Tensor) and value.dtype in REAL for value in values)
        if func in EXPORTS or not floats:
            return floats
        if func is torch.Tensor.view:
            return isinstance(values[-1], torch.dtype)
        if func is torch.Tensor.to:
            casts = any(isinstance(value, torch.Tensor | torch.dtype) for value in values[1:])
            return casts and self._dtype_reads
        return self._dtype_reads


class Listing:
    """Lists the arithmetic operators and numbers of a run, on their way to `run`.

    A reference that only passes `x.dtype` on, as in `torch.zeros(n, dtype=x.dtype)`, has the same
    listing whether it is widened or not. A cast, a branch on a dtype or `finfo` makes them differ.
    """

    def __init__(self, run: Dispatch) -> None:
        self._run = run
        self.entries: list[Any] = []

    def __call__(self, func: Any, types: Any, args: tuple, kwargs: dict | None) -> Any:
        kwargs = kwargs or {}
        if func._opname == "lift_fresh":
            self.entries.append(args[0].tolist())
        elif not is_metadata(func):
            numbers = [value for value in (*args, *kwargs.values()) if type(value) in (int, float)]
            self.entries.append((func, repr(numbers)))
        return self._run(func, types, args, kwargs)
