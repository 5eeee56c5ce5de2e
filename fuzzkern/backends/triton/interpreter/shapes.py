"""The builder's operations that move values about without changing them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import triton.language as tl

from fuzzkern.backends.triton.interpreter.formats import Handle
from fuzzkern.model.trace import Unrunnable


def _like(value: Handle, data: np.ndarray) -> Handle:
    return Handle(data, value.dtype, value.origin)


def _sizes(shape: Iterable[Any]) -> list[int]:
    return [size.__index__() for size in shape]


class Shapes:
    def create_make_range(self, block: Any, start: int, stop: int) -> Handle:
        return Handle(np.arange(start, stop, dtype=np.int32), tl.int32)

    def create_broadcast(self, value: Handle, shape: Iterable[Any]) -> Handle:
        # For blocks of the usual sizes a copy is quicker than `np.broadcast_to`.
        data = np.empty(_sizes(shape), value.data.dtype)
        data[...] = value.data
        return _like(value, data)

    def create_splat(self, block: Any, value: Handle) -> Handle:
        return self.create_broadcast(value, block.shape)

    def create_unsplat(self, value: Handle) -> Handle:
        return _like(value, value.data.reshape(1))

    def create_reshape(self, value: Handle, shape: Iterable[Any], *_: Any) -> Handle:
        return _like(value, value.data.reshape(_sizes(shape)))

    def create_expand_dims(self, value: Handle, axis: int) -> Handle:
        shape = value.data.shape
        return _like(value, value.data.reshape(*shape[:axis], 1, *shape[axis:]))

    def create_trans(self, value: Handle, order: Iterable[Any]) -> Handle:
        return _like(value, value.data.transpose(_sizes(order)))

    def create_cat(self, a: Handle, b: Handle) -> Handle:
        return Handle(np.concatenate([a.data, b.data]), a.dtype)

    def create_join(self, a: Handle, b: Handle) -> Handle:
        return Handle(np.stack([a.data, b.data], axis=-1), a.dtype)

    def create_split(self, value: Handle) -> tuple[Handle, Handle]:
        return _like(value, value.data[..., 0]), _like(value, value.data[..., 1])

    def create_gather(self, source: Handle, indices: Handle, axis: int) -> Handle:
        if indices.data.min() < 0 or indices.data.max() >= source.data.shape[axis]:
            raise Unrunnable("tl.gather with an index out of range depends on the GPU's layout")
        return _like(source, np.take_along_axis(source.data, indices.data, axis))

    def create_histogram(self, values: Handle, bins: int, mask: Handle | None) -> Handle:
        data = values.data if mask is None else values.data[mask.data]
        counted = data[(data >= 0) & (data < bins)].astype(np.intp)
        return Handle(np.bincount(counted, minlength=bins).astype(np.int32), tl.int32)
