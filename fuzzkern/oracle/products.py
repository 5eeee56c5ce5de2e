"""Finds the matrix products that a reference writes with elementwise operators.

A kernel computes `k[:, None] * v`, `(a * b).sum(-1)` and a loop of `y += a[:, j] * x[j]` with
`tl.dot`, so a declared precision has to cut their factors as it cuts those of `a @ b`. It does not
cover a product that is never added up, nor the `state * decay` of a recurrence, which a kernel
applies to its float32 accumulator: cutting that at every step would hide real errors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fuzzkern.oracle import operators
from fuzzkern.oracle.operators import is_float

Cut = Callable[[torch.Tensor], torch.Tensor]
_SCALINGS = operators.MOVES | {"mul", "div", "_to_copy"}
"""A product is still a term of a matrix product after one of these."""
_LINEAR = operators.EXACT | operators.ADDITIONS | _SCALINGS
"""A running sum is still one after one of these."""


class _Term(NamedTuple):
    """An elementwise product that nothing has overwritten."""

    factors: tuple[torch.Tensor, ...]
    """Empty if it has been copied or scaled since, or has overwritten one of them."""
    shape: torch.Size
    strides: tuple[int, ...]


class ElementwiseProducts:
    """Follows the products and running sums of one witness. Views share their storage's mark."""

    def __init__(self, cut: Cut) -> None:
        """`cut` gives a factor the error of the declared format."""
        self._cut = cut
        self._terms = WeakIdKeyDictionary()
        self._running_sums = WeakIdKeyDictionary()
        self._has_summed = False

    def needs_no_sum(self, args: tuple, backward: bool) -> bool:
        """Whether a product's factors are cut at once: it is an outer product, or it may be the
        gradient of a term, which a kernel takes with another matrix product."""
        if backward and self._has_summed and all(map(is_float, args)):
            return self._is_outer(args) or not any(map(self._is_running_sum, args))
        return self._is_outer(args)

    def _is_outer(self, args: tuple) -> bool:
        """Whether each factor is constant along an axis of its own, as in `torch.outer`."""
        if not all(is_float(factor) and factor.dim() for factor in args):
            return False
        rank = max(factor.dim() for factor in args)
        a, b = (_constant_axes(factor, rank) for factor in args)
        if (a - b and b - a) or (-1 in a and -2 in b) or (-2 in a and -1 in b):
            return True
        # An axis of length 1 may be one of the two, or only a batch of one.
        return bool(a and b) and len(a | b) > 1 and not any(map(self._is_running_sum, args))

    def is_term(self, value: Any) -> bool:
        return _is_in(self._terms, value)

    def summed(self, term: torch.Tensor) -> torch.Tensor:
        """The term as it would be had its factors been cut."""
        factors, shape, strides = self._terms[term.untyped_storage()]
        self._has_summed = True
        if not factors:
            return self._cut(term)
        a, b = factors
        error = term.new_empty_strided(shape, strides).copy_(self._cut(a) * self._cut(b) - a * b)
        error = error.nan_to_num_(0, 0, 0)
        return term + error.as_strided(term.shape, term.stride(), term.storage_offset())

    def added(self, value: torch.Tensor) -> torch.Tensor:
        """One side of an addition, with its factors cut if it is a new term."""
        is_new = self.is_term(value) and not self._is_running_sum(value)
        return self.summed(value) if is_new else value

    def note(self, name: str, args: tuple, result: Any, backward: bool) -> None:
        """Takes each operator that is no view, after it has run."""
        if not is_float(result):
            return
        storage = result.untyped_storage()
        is_cut = name == "mul" and self.needs_no_sum(args, backward)
        has_term = any(map(self.is_term, args))
        carries = name in _LINEAR and any(map(self._is_running_sum, args))
        if is_cut or carries or (has_term and name in operators.ADDITIONS):
            self._running_sums[storage] = True
        is_product = name == "mul" and all(map(is_float, args))
        is_term = (is_product and not is_cut) or (has_term and name in _SCALINGS)
        if is_term and storage.nbytes() == result.nbytes:
            factors = args if is_product and result is not args[0] else ()
            self._terms[storage] = _Term(factors, result.shape, result.stride())
        else:
            self._terms.pop(storage, None)

    def _is_running_sum(self, value: Any) -> bool:
        return _is_in(self._running_sums, value)


def _is_in(marked: WeakIdKeyDictionary, value: Any) -> bool:
    return bool(marked) and is_float(value) and value.untyped_storage() in marked


def _constant_axes(factor: torch.Tensor, rank: int) -> set[int]:
    """The axes, counted from the end, along which it is broadcast in a product of that rank."""
    return {
        axis
        for axis in range(-rank, 0)
        if axis < -factor.dim() or factor.shape[axis] == 1 or factor.stride(axis) == 0
    }
