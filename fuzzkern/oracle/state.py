"""The error of keeping state in its dtype from one step of a call to the next."""

from __future__ import annotations

import torch

from fuzzkern.oracle.casts import CAST_MARGIN
from fuzzkern.oracle.noise import MARGIN, Noise
from fuzzkern.oracle.operators import finite_size


def stored(values: torch.Tensor, dtype: torch.dtype, noise: Noise) -> torch.Tensor:
    """A witness's float64 state, with the error of one rounding. What `dtype` holds stays exact."""
    if values.dtype is not torch.float64 or dtype is torch.float64:
        return values
    info, size, held = torch.finfo(dtype), finite_size(values), values.to(dtype).double()
    bound = (size.clamp(min=info.smallest_normal) * (info.eps / 2)).masked_fill_(held == values, 0)
    step = bound.minimum(size) * noise.unit(values) * (CAST_MARGIN / MARGIN)
    moved = values + step.maximum(-size) * values.sign().nan_to_num()
    if not noise.style.flush:
        return moved
    # Outside the format's normal range rounding is no small error, so it is done for real.
    return moved.where((info.smallest_normal <= size) & (size <= info.max), held)
