"""Turns numbers into the codes of a quantised format, and codes back into exact numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fuzzkern.inputs.code_formats import E2M1, E2M1_SIZES, E8M0, E8M0_BIAS, Packing

_SIGN = 8
_E8M0_NAN = 255


def encoded(numbers: torch.Tensor, element: str, packing: Packing | None) -> torch.Tensor:
    """The stored form of numbers that are in the element type's range, and whole if it is."""
    if element == E8M0:  # Rounds down to a power of two.
        return (torch.frexp(numbers).exponent + (E8M0_BIAS - 1)).to(torch.uint8)
    if element == E2M1:
        sizes = numbers.new_tensor(E2M1_SIZES)
        nearest = torch.bucketize(numbers.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)
        numbers = nearest + _SIGN * numbers.signbit()
    if packing is None:
        return numbers
    nibbles = (numbers.long() & 15).unflatten(packing.axis, _words(numbers, packing))
    words = sum(
        nibbles.select(packing.axis, code) << 4 * at for at, code in enumerate(packing.order)
    )
    return torch.as_tensor(words).to(getattr(torch, packing.dtype))


def _words(unpacked: torch.Tensor, packing: Packing) -> tuple[int, int]:
    return unpacked.shape[packing.axis] // len(packing.order), len(packing.order)


def decoded(stored: torch.Tensor, element: str, packing: Packing | None) -> torch.Tensor:
    """The numbers that codes stand for, in float64."""
    if element == E8M0:  # From a table, since a device's `exp2` need not be exact.
        powers = [2.0 ** (byte - E8M0_BIAS) for byte in range(_E8M0_NAN)]
        return _looked_up([*powers, math.nan], stored.long())
    if packing is None:
        return stored.double()
    shifts = [4 * packing.order.index(code) for code in range(len(packing.order))]
    nibbles = torch.stack([(stored.long() >> shift) & 15 for shift in shifts], packing.axis)
    nibbles = nibbles.flatten(packing.axis - 1, packing.axis)
    if element == E2M1:
        return _looked_up([*E2M1_SIZES, *(-size for size in E2M1_SIZES)], nibbles)
    return ((nibbles ^ _SIGN) - _SIGN if element == "int4" else nibbles).double()


def _looked_up(table: Sequence[float], index: torch.Tensor) -> torch.Tensor:
    return torch.tensor(table, dtype=torch.float64, device=index.device).take(index)


def per_element(
    per_block: torch.Tensor, blocks: Sequence[int | None], shape: Sequence[int]
) -> torch.Tensor:
    """One value for each block, repeated to broadcast over `shape`. A last block may be short."""
    for axis, (block, size) in enumerate(zip(blocks, shape, strict=True)):
        if block is not None and block > 1:
            index = torch.arange(size, device=per_block.device) // block
            per_block = per_block.index_select(axis, index)
    return per_block
