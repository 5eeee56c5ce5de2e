"""Follows a widened reference's numbers out to numpy and Python, and back into torch."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fuzzkern.runtime.reference.dispatch import blamed, run_operator, users_line
from fuzzkern.runtime.reference.widening import REAL, WIDER, Widening

_ARRAYS = {torch.Tensor.numpy, torch.Tensor.__array__}
EXPORTS = _ARRAYS | {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__float__}
_CONSTRUCTORS = {
    torch.tensor: (0, "data"),
    torch.as_tensor: (0, "data"),
    torch.asarray: (0, "obj"),
    torch.Tensor.new_tensor: (1, "data"),
}
"""They round their data before any operator sees it. With the data's position and keyword."""
_POINTERS = {torch.Tensor.data_ptr, torch.Tensor.__dlpack__}
_WATCHED = {*EXPORTS, *_CONSTRUCTORS, *_POINTERS, torch.Tensor.__setitem__}


class Boundary(TorchFunctionMode):
    def __init__(self, widening: Widening) -> None:
        super().__init__()
        self._widening = widening

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WATCHED:
            return func(*args, **(kwargs or {}))
        if func in _POINTERS and args[0].dtype in WIDER:
            raise TypeError("code that reads a narrow tensor's memory cannot be run in float64")
        return blamed(self._cross, func, args, kwargs or {})

    def _cross(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func in _CONSTRUCTORS:
            return self._construct(func, args, kwargs)
        if func in EXPORTS and args[0].dtype in REAL:
            with torch._C._DisableTorchDispatch():
                exported = self._export(args[0], as_array=func in _ARRAYS)
                return run_operator(func, exported, *args[1:], **kwargs)
        if func is torch.Tensor.__setitem__ and args[0].dtype in WIDER:
            if isinstance(args[2], float):
                args = (*args[:2], self._constant(args[2], args[0]))
        return run_operator(func, *args, **kwargs)

    def _export(self, tensor: torch.Tensor, as_array: bool) -> torch.Tensor:
        self._widening.left_torch = self._widening.left_torch or users_line()
        exported = self._widening.export(tensor.detach(), as_array)
        return exported.cpu() if as_array else exported

    def _construct(self, func: Any, args: tuple, kwargs: dict) -> Any:
        position, keyword = _CONSTRUCTORS[func]
        data = args[position] if position < len(args) else kwargs.get(keyword)
        if isinstance(data, torch.Tensor):
            return run_operator(func, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            made = run_operator(func, *args, **kwargs)
            if isinstance(data, list | tuple) and made.dtype in REAL:
                data = tree_map_only(torch.Tensor, lambda x: self._export(x, False).item(), data)
        if made.dtype not in REAL:
            return made
        return self._constant(data, made).requires_grad_(made.requires_grad)

    def _constant(self, data: Any, like: torch.Tensor) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            wide = torch.tensor(data, dtype=WIDER.get(like.dtype, like.dtype), device=like.device)
            return self._widening.constant(wide, like.dtype)
