"""A call made of the user's own tensors, as JSON that another process can rebuild it from."""

from __future__ import annotations

import base64
from typing import Any

import torch

from fuzzkern.crossarch.compile_only import placed
from fuzzkern.errors import UsageError
from fuzzkern.executors.saved_call import SavedCall
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.runtime.call import Operand


def pack(call: SavedCall) -> dict[str, Any]:
    tensors: dict[str, Any] = {}

    def packed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # By identity, since one may be passed twice.
            tensors[str(id(value))] = _tensor_json(value)
            return {"tensor": str(id(value))}
        if type(value) in (list, tuple):
            return {type(value).__name__: [packed(item) for item in value]}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if not isinstance(value, bool | int | float | str | None):
            raise UsageError(f"for another process, give a choice such as {value!r} by its label")
        return value

    inputs = {name: packed(value) for name, value in call.inputs.items()}
    upstream = [packed(value) for value in call.upstream]
    return {"inputs": inputs, "upstream": upstream, "tensors": tensors, "config": call.config}


def unpack(packed: dict[str, Any]) -> SavedCall:
    tensors = {key: _tensor(**data) for key, data in packed["tensors"].items()}

    def unpacked(value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return tensors[key]
            case {"list": items}:
                return [unpacked(item) for item in items]
            case {"tuple": items}:
                return tuple(unpacked(item) for item in items)
            case {"dtype": name}:
                return getattr(torch, name)
        return value

    inputs = {name: unpacked(value) for name, value in packed["inputs"].items()}
    upstream = [unpacked(value) for value in packed["upstream"]]
    return SavedCall(inputs, upstream, packed["config"])


def _tensor_json(tensor: torch.Tensor) -> dict[str, Any]:
    operand = Operand.like(tensor)
    content = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(operand.values.flatten())
    return {
        "content": base64.b64encode(content.view(torch.uint8).numpy().tobytes()).decode(),
        "dtype": dtype_name(tensor.dtype),
        "shape": tensor.shape,
        "strides": operand.strides,
        "offset": operand.offset,
        "grad": tensor.requires_grad,
    }


def _tensor(
    content: str, dtype: str, shape: list[int], strides: list[int], offset: int, grad: bool
) -> torch.Tensor:
    values = torch.empty(shape, dtype=getattr(torch, dtype))
    if values.numel():
        values = torch.frombuffer(bytearray(base64.b64decode(content)), dtype=values.dtype)
    return placed(Operand(values.view(shape), tuple(strides), offset)).requires_grad_(grad)
