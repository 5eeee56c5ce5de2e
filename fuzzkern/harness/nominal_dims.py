"""Chooses the dims of a target's ordinary case."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from fuzzkern.harness.domain import Domain
from fuzzkern.harness.rare_dims import rarely_admitted
from fuzzkern.model.shapes import Dim, Dims

_ORDINARY = 64
"""A multiple of most tile sizes, and the kind of size that a kernel's author has tried."""
_MAX_ELEMENTS = 2**14
"""Small enough to interpret in well under a second."""
_ATTEMPTS = 200_000
_FIRST_ATTEMPTS = 2_000
"""If none of this many candidates is admitted, the search in rare_dims.py takes over."""
_ENOUGH, _ENOUGH_RARE = 200, 20


def nominal_dims(domain: Domain, stated: Dims) -> dict[str, int] | None:
    """Admissible dims near the ordinary size that keep the stated ones; None if none is found."""
    wanted = {name: dim.nearest(_ORDINARY) for name, dim in domain.dims.items()} | dict(stated)
    open_dims = [name for name in domain.free_dims if name not in stated]
    for name in open_dims * 6:
        if domain.elements(wanted) > _MAX_ELEMENTS:
            wanted[name] = domain.dims[name].nearest(max(wanted[name] // 2, 2))

    def distance(dims: Dims) -> float:
        return sum(abs(math.log((dims[n] + 0.1) / (wanted[n] + 0.1))) for n in open_dims)

    if domain.admits(wanted):
        return wanted
    candidates = _candidates(domain, wanted, open_dims)
    admitted: Iterator[dict[str, int]]
    admitted = filter(domain.admits, itertools.islice(candidates, _FIRST_ATTEMPTS))
    if first := list(itertools.islice(admitted, _ENOUGH)):
        admitted = itertools.chain(first, filter(domain.admits, candidates))
    elif open_dims:
        admitted = itertools.islice(rarely_admitted(domain, wanted, open_dims), _ENOUGH_RARE)
    return min(itertools.islice(admitted, _ENOUGH), key=distance, default=None)


def _candidates(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[dict[str, int]]:
    rng = random.Random(0)
    for _ in range(_ATTEMPTS if open_dims else 0):
        dims = dict(wanted)
        for name in rng.sample(open_dims, rng.randint(1, len(open_dims))):
            dims[name] = _draw(domain.dims[name], list(dims.values()), rng)
        yield dims


def _draw(dim: Dim, others: list[int], rng: random.Random) -> int:
    power = 2 ** rng.randint(0, dim.high.bit_length())
    related = rng.choice(others) * rng.choice((1, 1, 2, 3, 4, rng.choice(others)))
    return dim.nearest(rng.choice((power, related, rng.randint(0, power))))
