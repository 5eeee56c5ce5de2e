"""Instructions that check a hint on the device, as `interpreter/promises.py` does on a CPU."""

from __future__ import annotations

import functools
import math
from typing import Any

import triton.language as tl

from fuzzkern.backends.triton.hints import Claim, shape_of
from fuzzkern.backends.triton.instrument.emit import Emitter


class HintChecker:
    """Each method adds code for one block of integers or pointers, and returns a scalar flag."""

    def __init__(self, emit: Emitter, block: Any) -> None:
        self._emit, self._semantic, self._builder = emit, emit.semantic, emit.builder
        self._values, self._shape = emit.wide(block), shape_of(block)

    def is_false(self, hint: str, claim: Claim, may_be_ragged: bool) -> Any:
        semantic = self._semantic
        check = self._starts_stray if hint == "multiple_of" else self._groups_break
        false = functools.reduce(semantic.and_, (check(axis, claim) for axis in claim.axes))
        if not may_be_ragged:
            return false
        divisor = claim.size if hint == "multiple_of" else 1
        return semantic.and_(false, self._is_not_ragged(divisor))

    def _starts_stray(self, axis: int, claim: Claim) -> Any:
        emit, semantic = self._emit, self._semantic
        present = self._low_bits(self._values, claim.size)
        if not self._shape:
            return self._is_set(present)
        unlike = semantic.xor_(self._values, self._positions(axis, claim.step))
        astray = self._low_bits(unlike, claim.size)
        lowest = semantic.and_(astray, emit.subtract(0, astray))
        return semantic.and_(self._is_set(astray), semantic.greater_equal(present, lowest))

    def _groups_break(self, axis: int, claim: Claim) -> Any:
        emit, inner = self._emit, math.prod(self._shape[axis + 1 :])
        starts = emit.subtract(self._values, self._positions(axis, claim.step))
        shape = [math.prod(self._shape) // (claim.size * inner), claim.size, inner]
        groups = self._semantic.reshape(starts, shape, False)
        in_some = emit.fold(groups, self._builder.create_or, axis=1)
        in_all = emit.fold(groups, self._builder.create_and, axis=1)
        return emit.any(self._semantic.not_equal(in_some, in_all))

    def _is_not_ragged(self, divisor: int) -> Any:
        emit, semantic, values = self._emit, self._semantic, self._values
        lanes, zero = self._positions(0, 1), emit.wide(0)
        only_first = emit.call(tl.where, semantic.equal(lanes, zero), values, zero)
        first = emit.fold(only_first, self._builder.create_or)
        straight, largest = emit.add(first, lanes), emit.fold(values, self._builder.create_maxsi)
        out_of_line = semantic.not_equal(values, straight)
        early = emit.any(semantic.and_(out_of_line, semantic.less_equal(straight, largest)))
        return semantic.or_(early, self._is_set(self._low_bits(first, divisor)))

    def _low_bits(self, values: Any, divisor: int) -> Any:
        """The bits below the divisor that are set in any lane."""
        union = self._emit.fold(values, self._builder.create_or)
        return self._semantic.and_(union, self._emit.wide(divisor - 1))

    def _is_set(self, scalar: Any) -> Any:
        return self._semantic.not_equal(scalar, self._emit.wide(0))

    def _positions(self, axis: int, step: int) -> Any:
        emit, semantic = self._emit, self._semantic
        lanes = semantic.mul(
            emit.wide(semantic.arange(0, self._shape[axis])), emit.wide(step), False
        )
        for other in range(len(self._shape)):
            if other != axis:
                lanes = semantic.expand_dims(lanes, other)
        return lanes
