"""What the oracle measures about a violation, so that its severity can be worked out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

NonFinite = Literal["", "-inf", "inf", "nan"]
"""The last of these that some tensors hold; "" if all their elements are finite."""


@dataclass(frozen=True)
class Harm:
    """Measured on one call. For a violation in the forward pass, gradients are left out."""

    inputs: NonFinite = ""
    """Dead elements aside."""
    reference: NonFinite = ""
    """In the reference's results, once they are rounded to their dtypes."""
    kernel: NonFinite = ""
    is_extreme: bool = False
    """A few products of the inputs would leave float32's range."""
    has_budget: bool = True
    """False if no reference says what the result should be."""
    error: float = 0.0
    """The largest finite error that is well outside its budget. For a repeat, the difference."""
    scale: float = 0.0
    """The size of the largest finite element that the result should have."""
    roundoff: float = 0.0
    """That of the working dtype or of the result's, whichever is coarser; 0 for whole numbers."""
    wrong: int = 0
    total: int = 0
    """How many of the result's elements are wrong, and how many it has."""
    unmasks: bool = False
    """The reference gives -inf where the kernel gives a number of ordinary size."""
    is_refusal: bool = False
    """The exception comes from the launcher's own check of its arguments."""
