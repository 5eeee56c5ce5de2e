"""A call made of the user's own tensors, as `fk.check` is given one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuzzkern.errors import UsageError
from fuzzkern.harness.target import Target
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.runtime.call import Call, Operand


@dataclass(frozen=True)
class SavedCall:
    inputs: Mapping[str, Any]
    upstream: Sequence[torch.Tensor | None] = ()
    config: int = 0


def call_of(target: Target, saved: SavedCall, device: str) -> Call:
    """Returns the call with its tensors on the device. They keep their strides and offsets."""
    if set(saved.inputs) != set(target.inputs):
        raise UsageError(f"{target.name} takes {', '.join(target.inputs)}")

    def operand(tensor: torch.Tensor) -> Operand:
        like = Operand.like(tensor)
        return replace(like, values=like.values.to(device))

    operands: dict[int, Operand] = {}
    arguments, grad, dtype = dict(saved.inputs), [], target.domain.dtypes[0]
    for name, given in saved.inputs.items():
        if not isinstance(given, torch.Tensor):
            arguments[name] = target.inputs[name].from_literal(given)
            continue
        grad += [name] * (given.requires_grad and id(given) not in operands)
        arguments[name] = operands.setdefault(id(given), operand(given))
        if (spec := target.domain.arrays.get(name)) and spec.dtype is None:
            dtype = dtype_name(given.dtype)

    if not grad and any(given is not None for given in saved.upstream):
        first_names = {arguments[n]: n for n in reversed(target.grad) if arguments[n] is not None}
        if not (grad := [name for name in target.grad if name in first_names.values()]):
            raise UsageError("`upstream` is given, but no input requires a gradient")

    def upstream(position: int, shape: tuple[int, ...], wanted: torch.dtype) -> Operand | None:
        if not saved.upstream:
            return operand(torch.ones(shape, dtype=wanted))
        given = saved.upstream[position] if position < len(saved.upstream) else None
        return None if given is None else operand(given.to(wanted))

    return Call(arguments, dtype, device, tuple(grad), upstream, saved.config)
