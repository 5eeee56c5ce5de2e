"""Dead elements: an input's mask, zeros there for the reference, and garbage for the kernel."""

from __future__ import annotations

from dataclasses import replace

import torch

from fuzzkern.errors import HarnessError
from fuzzkern.inputs import function
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, Operand
from fuzzkern.model.case import Layout
from fuzzkern.model.dtypes import dtype_name, storable


def mask(spec: ArrayInput, shape: torch.Size, context: BuildContext) -> torch.Tensor:
    """The result of the input's `dead` function, broadcast to `shape`."""
    assert spec.dead is not None
    given = function.call(spec.dead, "dead", context)
    subject = f"the dead function of input {context.name!r}"
    if isinstance(given, bool):
        given = torch.tensor(given)
    if not isinstance(given, torch.Tensor) or given.dtype is not torch.bool:
        kind = given.dtype if isinstance(given, torch.Tensor) else type(given).__name__
        raise HarnessError(f"{subject} must return a tensor of torch.bool, not {kind}")
    try:
        return given.to(context.device).expand(shape)
    except RuntimeError:
        raise HarnessError(
            f"{subject} returns a mask of shape {list(given.shape)}, which does not broadcast to"
            f" the input's shape {list(shape)}"
        ) from None


def where(dead: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`torch.where`, for float8 too."""
    if other.element_size() > 1:
        return torch.where(dead, chosen, other)
    return torch.where(dead, chosen.view(torch.uint8), other.view(torch.uint8)).view(other.dtype)


def with_mask(operand: Operand, dead: torch.Tensor) -> Operand:
    """The same operand for the kernel, of which the reference gets only the live elements."""
    live = where(dead, operand.values.new_zeros(()), operand.values)
    return replace(operand, dead=dead, logical=Operand(live, operand.strides, dead=dead))


def with_garbage(
    operand: Operand, dead: torch.Tensor, spec: ArrayInput, context: BuildContext
) -> Operand:
    """The operand with the case's garbage in its dead elements."""
    like, kind = operand.values, context.case.garbage.get(context.name)
    if kind is None:
        garbage = like.new_zeros(())
    elif kind == "stale" or not like.is_floating_point():
        earlier = context._replace(case=replace(context.case, seed=context.case.seed + 1))
        garbage = spec.build(spec.nominal(), earlier).values
    else:
        number = torch.finfo(like.dtype).max if kind == "huge" else float(kind)
        number = storable(number, dtype_name(like.dtype))
        garbage = torch.tensor(number, dtype=like.dtype).to(like.device)
    operand = replace(operand, values=where(dead, garbage, like))
    if 0 in operand.strides and like.numel():  # Dead and live elements would coincide.
        strides, _ = spec.placement(Layout(), tuple(like.shape), context.case.dtype)
        operand = replace(operand, strides=strides)
    return operand
