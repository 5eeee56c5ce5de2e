"""Draws the dims of a case, within the harness's `where` and the limit on a case's size."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence

from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.model.case import Case, Scalar
from fuzzkern.model.shapes import Dims

MAX_ELEMENTS = 2**24 + 2**16
"""Over all inputs of an ordinary case. The float64 copies of more would pass the 2 GB that it may
take, so only a large case has more."""
SMALL_CASE = 2**18
"""Running out of memory is the kernel's fault only on a case of fewer elements than this."""
_CORNER_SHARE = 0.04
"""Limits on a product of dims are met where several are at their largest."""
ATTEMPTS = 200


def fits(domain: Domain, dims: Dims, scalars: Mapping[str, Scalar] | None = None) -> bool:
    return domain.admits(dims, scalars) and domain.elements(dims) <= MAX_ELEMENTS


def is_ordinary_size(domain: Domain, dims: Dims) -> bool:
    """Whether the inputs fit an ordinary case, and so would a result as large as any two dims."""
    longest = sorted(dims.values())[-2:]
    return max(domain.elements(dims), math.prod(longest)) <= MAX_ELEMENTS // 4


def takes_much_memory(case: Case, domain: Domain) -> bool:
    """Whether it has to take a turn, under the cap for large cases. A nominal case may have to."""
    if case.is_large:
        return not is_ordinary_size(domain, case.dims)
    return domain.elements(case.dims) > MAX_ELEMENTS


def redraw(
    domain: Domain,
    dims: Dims,
    names: Sequence[str],
    constants: Sequence[int],
    rng: random.Random,
    scalars: Mapping[str, Scalar] | None = None,
) -> dict[str, int]:
    """Draws the named dims anew, and then others until `where` holds. May give `dims` back."""
    drawn = dict(dims)
    for _ in range(ATTEMPTS if names else 0):
        for name in names:
            others = [size for other, size in drawn.items() if other != name]
            drawn[name] = draw_size(domain.dims[name], others, constants, rng)
        if fits(domain, drawn, scalars):
            return drawn
        names = [rng.choice(domain.free_dims)]
    return dict(dims)


def fresh_dims(domain: Domain, constants: Sequence[int], rng: random.Random) -> dict[str, int]:
    """Often all but one or two dims are small, which lets those be large at little cost."""
    names = rng.sample(domain.free_dims, len(domain.free_dims))
    small = names[rng.choice((1, 2, len(names))) :]
    start = dict(domain.nominal)
    for name in small:
        dim = domain.dims[name]
        start[name] = dim.nearest(max(dim.low, 1) + rng.choice((0, 0, 1, 1, 2, 3, 7)))
    large = [name for name in names if name not in small]
    corner = start | {name: domain.dims[name].high for name in large}
    if rng.random() < _CORNER_SHARE and fits(domain, corner):
        return corner
    drawn = redraw(domain, start, large, constants, rng)
    return drawn if fits(domain, drawn) else dict(domain.nominal)
