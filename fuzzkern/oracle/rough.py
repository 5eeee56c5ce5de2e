"""When a result is roughly right: all its errors are small beside its largest element."""

from __future__ import annotations

import torch

from fuzzkern.model import places
from fuzzkern.oracle.elements import Pair
from fuzzkern.oracle.noise import Arithmetic

ROUNDOFFS, _NARROW_ROUNDOFFS = 1024, 16
GROSS = 2.0**-5
"""An error of this share of a result's largest element is never roughly right."""


def share(pair: Pair, arithmetic: Arithmetic) -> float:
    """The error to expect of a sound kernel, as a share of a result's largest element."""
    saved = arithmetic.saved if places.is_gradient(pair.place) else None
    narrow = arithmetic.operands or arithmetic.convolved or saved
    return ROUNDOFFS * arithmetic.roundoff + (_NARROW_ROUNDOFFS * narrow.roundoff if narrow else 0)


def limit(pair: Pair, largest: torch.Tensor, arithmetic: Arithmetic) -> torch.Tensor:
    """The most that each element of a roughly right result may err. Integers have to be exact."""
    if pair.limits is None:
        return pair.rounding
    allowed = min(share(pair, arithmetic) + 2 * pair.limits.roundoff, GROSS)
    return pair.rounding.maximum(allowed * largest)
