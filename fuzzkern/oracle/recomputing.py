"""Rounding in which an error does not cancel just because one value is used twice.

Autograd keeps softmax's result and feeds one product to both sides of a difference. FlashAttention
computes each of those a second time, by another route, and gets another error.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from fuzzkern.oracle import operators
from fuzzkern.oracle.element_notes import ElementNotes
from fuzzkern.oracle.noise import Arithmetic, Noise, sum_growth
from fuzzkern.oracle.operators import finite_size, functional, is_float, mapped, name_of
from fuzzkern.oracle.rounding import Rounding

_REDUCTIONS = frozenset({"sum", "mean"})
_PASSING = operators.EXACT | operators.WELL_CONDITIONED | operators.FUNCTIONS | operators.ADDITIONS


@dataclass(frozen=True)
class ErrorBound:
    """How far a second computation of a tensor could be from the first."""

    size: torch.Tensor
    origin: int
    """The earliest product or addition that it stems from."""
    summed: bool = False
    """It passes through one sum only, or it would grow without bound along a recurrence."""


class Recomputing(Rounding):
    """Follows the error of each product and addition as far as the next product. It is drawn afresh
    for a saved tensor, and where two uses of one value are added in the backward pass."""

    def __init__(self, arithmetic: Arithmetic, noise: Noise, dtype: str) -> None:
        super().__init__(arithmetic, noise, dtype)
        self._bounds: ElementNotes[tuple[int, bool]] = ElementNotes()

    def restored(self, saved: torch.Tensor) -> torch.Tensor:
        bound, kept = self._bound(saved), super().restored(saved)
        if bound is not None:
            kept = kept + bound.size * self._noise.unit(saved)
            self._set(kept, ErrorBound(bound.size, bound.origin))
        return kept

    def _with_noise(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name, bound, twice = name_of(func), None, None
        if operators.is_view(func) or "out" in kwargs:
            return super()._with_noise(func, args, kwargs)
        if name in operators.MATRIX_PRODUCTS and any(map(is_float, args)):
            bound = self._of_product(functional(func), args, kwargs)
        elif name in _PASSING or name in _REDUCTIONS:
            bound, twice = self._passed_on(func, args, kwargs)
        if name in operators.ADDITIONS and any(map(is_float, args)):
            size = (finite_size(args[0]) + finite_size(args[1])) * self.arithmetic.roundoff
            bound = _joined([ErrorBound(size, self.operators), *([bound] if bound else [])])
        result = super()._with_noise(func, args, kwargs)
        if twice is not None and self.backward:
            result.add_(twice * self._noise.unit(result))
        if bound is not None or func._schema.is_mutable:
            self._set(result, bound)
        return result

    def _overwrite(self, out: torch.Tensor, part: torch.Tensor) -> None:
        super()._overwrite(out, part)
        if bound := self._bound(part):
            self._set(out, ErrorBound(bound.size.reshape(out.shape), bound.origin))

    def _of_product(self, func: Any, args: tuple, kwargs: dict) -> ErrorBound:
        arithmetic = self.arithmetic
        sizes = func(*mapped(args, finite_size), **kwargs).abs()
        size = sizes * (sum_growth(args[-2].shape[-1]) * arithmetic.roundoff)
        # In the backward pass the other route goes by the saved output, which is narrow.
        formats = (arithmetic.operands, arithmetic.saved if self.backward else None)
        if narrow := max((form.roundoff for form in formats if form), default=0):
            squares = func(*mapped(args, lambda x: finite_size(x).square()), **kwargs)
            size += (squares.abs().sqrt() + finite_size(func(*args, **kwargs))) * narrow
        return ErrorBound(size, self.operators)

    def _passed_on(
        self, func: Any, args: tuple, kwargs: dict
    ) -> tuple[ErrorBound | None, torch.Tensor | None]:
        """The result's error bound, and the part of it that came by both terms of an addition."""
        name = name_of(func)
        sums = name in _REDUCTIONS
        bounds = {i: self._bound(value) for i, value in enumerate(args)}
        inexact = {i: bound for i, bound in bounds.items() if bound and not (sums and bound.summed)}
        pure, gain = functional(func), self._noise.style.gain
        if not inexact or pure is None or not is_float(plain := pure(*args, **kwargs)):
            return None, None
        effects = []
        for i, bound in inexact.items():
            moved = pure(*args[:i], args[i] + bound.size * gain, *args[i + 1 :], **kwargs)
            size = (moved - plain).abs().nan_to_num(0) / gain
            size = size.where(plain.isfinite(), 0)
            effects.append(ErrorBound(size, bound.origin, bound.summed or sums))
        if len(effects) != 2 or effects[0].origin != effects[1].origin:
            return _joined(effects), None
        if name not in operators.ADDITIONS:
            return effects[0] if name == "div" else _joined(effects), None
        twice = torch.minimum(effects[0].size, effects[1].size)
        bound = ErrorBound(twice, effects[0].origin, all(effect.summed for effect in effects))
        # A sum that is computed anew errs by all its terms, however small the other side is.
        summed = [effect.size for effect in effects if effect.summed]
        return bound, summed[0] if len(summed) == 1 else twice

    def _bound(self, value: Any) -> ErrorBound | None:
        found = self._bounds.get(value)
        return found and ErrorBound(found[0], *found[1])

    def _set(self, result: Any, bound: ErrorBound | None) -> None:
        if bound and is_float(result) and result.dtype is torch.float64:
            self._bounds.set(result, bound.size, (bound.origin, bound.summed))
        else:
            self._bounds.set(result, None, (0, False))


def _joined(bounds: list[ErrorBound]) -> ErrorBound:
    size = functools.reduce(torch.add, (bound.size for bound in bounds))
    return ErrorBound(size, min(b.origin for b in bounds), any(b.summed for b in bounds))
