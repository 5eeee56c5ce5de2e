"""Arithmetic on whole numbers, which is exact until a kernel folds it into a product.

With noise, `(x.round() + 3).to(torch.int8)` would be cut to the integer below in every other
witness, and no quantiser could be judged. Without any, `q * s - z * s` could not pass for
`(q - z) * s`.
"""

from __future__ import annotations

from typing import Any

import torch

from fuzzkern.oracle.element_notes import ElementNotes
from fuzzkern.oracle.operators import (
    ADDITIONS,
    KEEPING_WHOLE,
    MAKING_WHOLE,
    finite_size,
    is_float,
    name_of,
)


class WholeNumbers:
    """Tracks which of a witness's tensors hold only whole numbers."""

    def __init__(self) -> None:
        self._terms: ElementNotes[None] = ElementNotes()
        """For each whole result: the size of its terms if it is a sum, and otherwise zero."""
        self.rounds = False
        """Whether anything has been rounded to a whole number."""

    def terms(self, func: Any, args: tuple, kwargs: dict) -> torch.Tensor | None:
        """What to note for the result, or None if that is not known to be whole."""
        name = name_of(func)
        if name in MAKING_WHOLE and not kwargs.get("decimals"):
            self.rounds = True
            return torch.zeros(())
        if name not in KEEPING_WHOLE:
            return None
        known = [self._terms.get(arg) for arg in args]
        if not any(known) and (name not in ADDITIONS or any(map(is_float, args))):
            return None
        unknown = (arg for arg, found in zip(args, known, strict=True) if not found)
        if not all(map(_is_whole, (*unknown, *kwargs.values()))):
            return None
        if name in ADDITIONS:
            return torch.as_tensor(finite_size(args[0]) + finite_size(args[1]))
        return known[0][0] if name == "_to_copy" and known[0] else torch.zeros(())

    def note(self, result: Any, terms: torch.Tensor | None) -> None:
        if terms is not None and is_float(result) and result.dtype is torch.float64:
            result.round_()
        self._terms.set(result, terms, None)

    def folded(self, args: tuple) -> torch.Tensor | None:
        """The size of a product's terms, were it multiplied out."""
        for factor, other in (args, args[::-1]):
            if known := self._terms.get(factor):
                return known[0] * finite_size(other)
        return None


def _is_whole(value: Any) -> bool:
    if isinstance(value, float):
        return value.is_integer()
    return not is_float(value) or not value.frac().any()
