"""Turns what a kernel or a reference returned into tensors that can be compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fuzzkern.errors import HarnessError
from fuzzkern.harness.masked import Masked
from fuzzkern.harness.target import Target
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.memory import bits

Masks = Mapping[str, torch.Tensor]
"""By place, and of that result's shape: true at the elements that are judged."""


def is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, bool | int | float | np.bool_ | np.integer | np.floating)


def scalar_tensor(number: Any, device: str) -> torch.Tensor:
    """A Python or numpy number as a bool, int64 or float64 tensor."""
    if isinstance(number, bool | np.bool_):
        return torch.tensor(bool(number), device=device)
    if isinstance(number, int | np.integer) and -(2**63) <= int(number) < 2**63:
        return torch.tensor(int(number), device=device)
    return torch.tensor(float(number), dtype=torch.float64, device=device)


def mask_of(leaf: Masked, place: str, target: Target, device: str) -> torch.Tensor:
    """The mask, broadcast to its tensor. Raises HarnessError if it does not fit."""
    tensor, where = leaf.tensor, f"{target.file}:{target.line}: fk.masked in {place}"
    mask = torch.tensor(leaf.mask) if isinstance(leaf.mask, bool) else leaf.mask
    if not isinstance(tensor, torch.Tensor):
        raise HarnessError(f"{where} needs a tensor, not {type(tensor).__name__}")
    if not isinstance(mask, torch.Tensor) or mask.dtype is not torch.bool:
        given = getattr(mask, "dtype", type(mask).__name__)
        raise HarnessError(f"{where} needs a bool tensor for its mask, not {given}")
    sizes = zip(reversed(mask.shape), reversed(tensor.shape), strict=False)
    if mask.dim() > tensor.dim() or any(size not in (1, whole) for size, whole in sizes):
        raise HarnessError(
            f"{where} has a mask of shape {list(mask.shape)}, which does not broadcast to the"
            f" tensor's {list(tensor.shape)}"
        )
    return mask.to(device, copy=True).expand(tensor.shape)


def zeroed(tensor: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """The tensor with zeros outside the mask, so that every check passes over those elements."""
    if mask is None or mask.shape != tensor.shape:
        return tensor
    outside = ~mask.to(tensor.device)
    if tensor.is_complex():
        return tensor.masked_fill(outside, 0)
    # As integers, since CUDA cannot fill every dtype.
    return bits(tensor.resolve_neg().contiguous()).masked_fill(outside, 0).view(tensor.dtype)


def upstream_of(
    call: Call, position: int, shape: torch.Size, dtype: torch.dtype, mask: torch.Tensor | None
) -> Operand | None:
    """The call's gradient for an output. The first to ask for it zeroes it outside `mask`."""
    if mask is None:
        return call.gradient(position, shape, dtype)

    def masked(*request: Any) -> Operand | None:
        if (given := call.upstream(*request)) is None or given.values.shape != mask.shape:
            return given
        values = zeroed(given.values, mask)
        # A broadcast tensor cannot be zero in some places only.
        return Operand.like(values) if 0 in given.strides else replace(given, values=values)

    return replace(call, upstream=masked).gradient(position, shape, dtype)
