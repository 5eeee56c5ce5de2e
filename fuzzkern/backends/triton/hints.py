"""What `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` promise the compiler.

The meanings are those of Triton's AxisInfo analysis. Along each axis a block is cut into equal
groups. `max_contiguous` and `max_constancy` give the length of a group whose values count up by
one element, or stay the same. `multiple_of` divides the *first* value of each contiguous group,
in bytes for a pointer. The interpreter and the probes both work from the rules here.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import triton.language as tl

from fuzzkern.backends.triton.errors import genuine
from fuzzkern.backends.triton.interpreter.ordering import reachable_nodes

HINTS = ("multiple_of", "max_contiguous", "max_constancy")

_WIDEST_ACCESS = 16
"""Bytes. The compiler has no use for more alignment, and a CPU's tensors have less than a GPU's."""
_LARGEST_DIVISOR = 2**30


class Claim(NamedTuple):
    """One thing that a hint says. It is true if it holds along any one of `axes`."""

    size: int
    """The divisor, or the length of a group. A power of two above 1."""
    axes: tuple[int, ...]
    step: int
    """What each lane of a group adds to the one before."""


def claims(hint: str, block: Any, values: Any) -> list[Claim]:
    """Raises what the compiler does for a hint that does not fit the block."""
    values = tl.core._unwrap_if_constexpr(values)
    listed = values if isinstance(values, list | tuple | tl.tuple) else [values]
    numbers = [tl.core._unwrap_if_constexpr(value) for value in listed]
    if not all(isinstance(number, int) for number in numbers):
        raise genuine(TypeError(f"the values of {hint} must have type `constexpr[int]`"))
    shape = shape_of(block)
    if len(numbers) != max(len(shape), hint == "multiple_of"):
        raise genuine(ValueError(f"Shape of input to {hint} does not match the length of values"))
    is_pointer = block.dtype.is_ptr()
    if not (block.dtype.is_int() or (is_pointer and not block.dtype.element_ty.is_block())):
        return []
    step = width(block) if is_pointer else 1
    powers = [number & -number for number in numbers]
    if hint == "multiple_of":
        # (16, 16) is the usual way to say that rows are aligned. The compiler acts on the number
        # of the contiguous axis alone, so any axis may be the one that makes it true.
        limit = _WIDEST_ACCESS if is_pointer else _LARGEST_DIVISOR
        divisors = sorted({min(power, limit) for power in powers if power > 1})
        return [Claim(divisor, tuple(range(len(numbers))), step) for divisor in divisors]
    step *= hint == "max_contiguous"
    lengths = map(min, powers, shape)
    return [Claim(length, (axis,), step) for axis, length in enumerate(lengths) if length > 1]


def shape_of(block: Any) -> Sequence[int]:
    return [int(tl.core._unwrap_if_constexpr(size)) for size in block.shape]


def width(pointers: Any) -> int:
    """Returns the bytes in the element that each points to."""
    element = pointers.dtype.element_ty
    return 8 if element.is_ptr() else max(element.primitive_bitwidth // 8, 1)


def may_be_ragged(hint: str, block: Any, kernel: FunctionType) -> bool:
    """Whether the offsets of a last, partial tile may wrap round, or be clamped, past its end.

    Matrix multiplications, Triton's tutorials included, do that with `% M` or `tl.where` and
    then call the whole tile contiguous. Those lanes only feed results that are masked off.

    After `% M` a vector load may be misaligned, but only if the compiler knows that the rows are
    aligned. That depends on the strides by which the offsets are multiplied later, so the hint's
    values cannot tell it from the harmless case. The kernel as written then faults on a GPU.
    """
    is_offsets = block.dtype.is_int() and len(block.shape) == 1
    return hint != "max_constancy" and is_offsets and _multiplies_matrices(kernel)


@functools.lru_cache(maxsize=1024)
def _multiplies_matrices(kernel: FunctionType) -> bool:
    calls = (node.func for node in reachable_nodes(kernel) if isinstance(node, ast.Call))
    return any(ast.unparse(call).rpartition(".")[2] in ("dot", "dot_scaled") for call in calls)
