"""Notices when a launcher reads a value that a kernel which was not run would have written."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from fuzzkern.backends.fake_cuda import faking_cuda
from fuzzkern.runtime.modes import Mode

_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_METHODS = ("tolist", "numpy", "__index__", "__int__", "__float__")
_MASKS = (torch.bool, torch.uint8)


class SkippedWrites(Mode):
    """Follows unwritten storages through torch's operators, and calls `on_read` at a host read."""

    def __init__(self, on_read: Callable[[], None], zeroed: bool) -> None:
        """With `zeroed`, fresh memory holds zeros, so that a guess is the same each time."""
        super().__init__()
        _watch_methods()
        self._on_read, self._zeroed = on_read, zeroed
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, values: Iterable[Any]) -> None:
        self._storages.update(_storages(values))

    def check(self, values: Iterable[Any]) -> None:
        if self.has_any(values):
            self._on_read()

    def has_any(self, values: Iterable[Any]) -> bool:
        return bool(self._storages) and any(s in self._storages for s in _storages(values))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._opname
        if custom := OPDEFS.get(func._name):
            # Its launches are the target's own, and it may be registered for CUDA alone.
            if body := custom._backend_fns.get("cuda") or custom._backend_fns.get(None):
                with torch._C._EnableTorchFunction(), faking_cuda(), self:
                    return body(*args, **kwargs)
        given = tree_leaves((args, kwargs)) if self._storages else []
        if name == "index":
            self.check(index for index in args[1] if index is not None and index.dtype in _MASKS)
        elif _READING_TAGS.intersection(func.tags):
            self.check(given)
        result = func(*args, **kwargs)
        if "empty" in name and self._zeroed and not result.is_meta:
            result.untyped_storage().fill_(0)
        by_shape = name.endswith("_like") or name.startswith("new_")
        if not by_shape and self.has_any(given):
            self.add(tree_leaves(result))
        return result


@functools.cache
def _watch_methods() -> None:
    """Hooks the reads that are no operator, or that `torch.tensor` hides from modes."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            for mode in _get_current_dispatch_mode_stack():
                if isinstance(mode, SkippedWrites):
                    mode.check([tensor])
            return method(tensor, *args, **kwargs)

        return read

    for name in _READING_METHODS:
        setattr(torch.Tensor, name, watched(getattr(torch.Tensor, name)))


def _storages(values: Iterable[Any]) -> Iterable[torch.UntypedStorage]:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)
