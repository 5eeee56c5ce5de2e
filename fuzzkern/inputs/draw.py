"""Draws random changes to the values of a tensor."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import DrawContext
from fuzzkern.model.case import Mark, Span, Values
from fuzzkern.model.dtypes import FLOATS, Format

_PATTERNS = {
    "normal": 2,
    "uniform": 2,
    "constant": 3,
    "ramp": 1,
    "cancel": 2,
    "onehot": 3,
    "sparse": 2,
    "integers": 2,
    "wide": 1,
}
_LANDMARKS = (11.0, 12.0, 17.0, 20.0, 50.0, 88.0, 89.0, 104.0, 256.0, 1e3, 1e4, 65504.0)
"""Where exp, a square or a sum saturates, overflows or underflows in float16 or float32."""


def vary_values(values: Values, spec: ArrayInput, context: DrawContext) -> Values:
    """Changes one thing: the pattern, the scale, the offset, a mask, or one more mark."""
    rng, shape = context.rng, context.shape
    limits = FLOATS.get(spec.dtype or context.case.dtype, FLOATS["float32"])
    match rng.choices(("pattern", "scale", "shift", "mask", "mark"), (4, 3, 2, 2, 6))[0]:
        case "pattern":
            pattern = rng.choices(list(_PATTERNS), list(_PATTERNS.values()))[0]
            return replace(values, pattern=pattern, axis=_axis(len(shape), rng))
        case "scale":
            sign = rng.choice((1, 1, 1, -1))
            return replace(values, scale=sign * _magnitude(spec, limits, rng))
        case "shift":
            size = rng.choice((1.0, 3.0, 10.0, 100.0, 1e3, 1e4, _magnitude(spec, limits, rng)))
            return replace(values, shift=rng.choice((1, 1, -1)) * size)
        case "mask":
            # What masking leaves of a row: a few live elements at one end, whatever its length.
            fill = rng.choice((-math.inf, -math.inf, -math.inf, 0.0, -1e4))
            live = rng.choice((1, 1, 2, 16))
            span = rng.choice(((0, -live), (0, -live), (live, 2**31)))
            if spec.admits(fill):
                return with_mark(values, Mark(repr(fill), (span,)))
    special = _special(spec, limits, context.reals, rng)
    return with_mark(values, Mark(repr(special), draw_box(shape, rng)))


def masked(values: Values, spec: ArrayInput, context: DrawContext) -> Values:
    """Adds one of the declared special values, placed as a mask would place it."""
    rng = context.rng
    return with_mark(values, Mark(rng.choice(spec.special), draw_mask(context.shape, rng)))


def draw_mask(shape: Sequence[int], rng: random.Random) -> tuple[Span, ...]:
    """The tail or the head of every row or of one, or else any box of `draw_box`."""
    if not shape or rng.random() < 0.5:
        return draw_box(shape, rng)
    sizes, one_row = list(reversed(shape)), rng.random() < 0.4
    box: list[Span] = [(_position(size, rng), 1) if one_row else None for size in sizes]
    axis = rng.choice((0, _axis(len(sizes), rng)))
    edge = _position(sizes[axis], rng) or 1
    box[axis] = rng.choice(((edge, 2**31), (edge, 2**31), (0, edge)))
    return tuple(box)


def with_mark(values: Values, mark: Mark) -> Values:
    """Adds the mark, and keeps only the two latest of the others."""
    return replace(values, marks=(*values.marks[-2:], mark))


def _axis(rank: int, rng: random.Random) -> int:
    return rng.choice((0, rng.randrange(max(rank, 1))))


def _magnitude(spec: ArrayInput, limits: Format, rng: random.Random) -> float:
    if spec.range and math.isfinite(reach := max(map(abs, spec.range))) and rng.random() < 0.5:
        return reach * 2.0 ** -rng.randint(0, 12)
    # Most draws stay where arithmetic is still meaningful; the rest span the whole dtype.
    top = min(int(math.log2(limits.largest)), 127) - 2
    bottom = max(int(math.log2(limits.smallest_normal)), -126)
    least = max(int(math.log2(limits.smallest_step)), -20)
    low, high = rng.choices(
        ((-4, 7), (least, min(14, top)), (bottom, top), (bottom - 4, bottom - 2)), (9, 7, 3, 1)
    )[0]
    return 2.0 ** rng.randint(low, high)


def _special(
    spec: ArrayInput, limits: Format, constants: Sequence[float], rng: random.Random
) -> float:
    sign = rng.choice((1.0, -1.0))
    largest = min(limits.largest, FLOATS["float32"].largest)
    weighted = (
        (math.nan, 4),
        (math.inf, 3),
        (-math.inf, 4),
        (0.0, 3),
        (-0.0, 1),
        (sign, 1),
        (sign * rng.choice((largest, largest / 2, math.sqrt(largest) * 2)), 2),
        (sign * limits.smallest_normal * rng.choice((1, 0.5, 0.75, 2 * limits.roundoff)), 2),
        (sign * rng.choice(_LANDMARKS), 2),
        (sign * _magnitude(spec, limits, rng), 2),
        (sign * rng.choice(constants or [1.0]) * rng.choice((1, 1, 0.99, 1.01, 2)), 2),
        *((float(bound), 4) for bound in spec.range or ()),
    )
    allowed = [pair for pair in weighted if spec.admits(pair[0])]
    return rng.choices([value for value, _ in allowed], [weight for _, weight in allowed])[0]


def draw_box(shape: Sequence[int], rng: random.Random) -> tuple[Span, ...]:
    """One element, one row or column, a run along an axis, or everything."""
    sizes = list(reversed(shape))
    if not sizes:
        return ()
    box: list[Span] = [(_position(size, rng), 1) for size in sizes]
    axis = _axis(len(sizes), rng)
    match rng.choices(("element", "row", "slab", "run", "all"), (8, 3, 3, 5, 1))[0]:
        case "row":
            box[axis] = None
        case "slab":
            box = [span if at == axis else None for at, span in enumerate(box)]
        case "run":
            run = _run(sizes[axis], rng)
            box = [run if at == axis else rng.choice((span, None)) for at, span in enumerate(box)]
        case "all":
            return ()
    return tuple(box)


def _position(size: int, rng: random.Random) -> int:
    inside = rng.randrange(max(size, 1))
    tile_edge = 2 ** inside.bit_length() // 2 - rng.randint(0, 1)
    return rng.choice((0, -1, inside, inside, tile_edge))


def _run(size: int, rng: random.Random) -> Span:
    """Whole blocks at the front, in the middle or at the back, or all but one element."""
    widest = max(size - 1, 1).bit_length() - 1
    block = 2 ** rng.choice((widest, rng.randint(0, widest)))
    inner = rng.randrange(max(size // block, 1)) * block
    rest = max(size - 1, 1)
    return rng.choice(
        ((0, block), (0, block), (inner, block), (-block, block), (0, rest), (1, rest))
    )
