"""Chooses the dims of a target's ordinary case."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator

from fuzzkern.errors import HarnessError
from fuzzkern.spec.domain import Dim, Dims, Domain

_ORDINARY = 64
"""A multiple of most tile sizes, and the kind of size that a kernel's author has tried."""
_MAX_ELEMENTS = 2**14
"""Small enough to interpret in well under a second."""
_ATTEMPTS = 200_000
_FIRST_ATTEMPTS = 2_000
"""If none of so many is admitted, the rest are drawn in bulk, which is many times quicker."""
_BATCH = 10_000
_SWEPT = 40_000
"""Sizes tried in order, one dim at a time, over all the dims."""
_ENOUGH = 200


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
    admitted = filter(domain.admits, itertools.islice(candidates, _FIRST_ATTEMPTS))
    if first := list(itertools.islice(admitted, _ENOUGH)):
        admitted = itertools.chain(first, filter(domain.admits, candidates))
    elif open_dims:
        admitted = _rarely_admitted(domain, wanted, open_dims)
    return min(itertools.islice(admitted, _ENOUGH), key=distance, default=None)


def _rarely_admitted(
    domain: Domain, wanted: Dims, open_dims: list[str]
) -> Iterator[dict[str, int]]:
    """The number of tries is fixed, and not their time, so that every process gets one answer."""
    rows = itertools.chain(
        _sweeps(domain, wanted, open_dims), _bulk_candidates(domain, wanted, open_dims)
    )
    where, names = domain.where, list(wanted)
    for row in rows:
        dims = dict(zip(names, row, strict=False))
        try:
            if where and not where(dims):  # It costs much less than the shapes do.
                continue
        except HarnessError:
            pass  # It need not be defined for dims that the shapes rule out.
        if domain.admits(dims):
            yield dims


def _sweeps(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[list[int]]:
    """All the open dims at one small size, and then each through its sizes from the least."""
    for size in range(_ORDINARY * 2, -1, -1):
        yield [domain.dims[n].nearest(size) if n in open_dims else wanted[n] for n in wanted]
    for name in open_dims:
        dim, row, at = domain.dims[name], list(wanted.values()), list(wanted).index(name)
        for size in (dim.allowed or range(dim.low, dim.high + 1))[: _SWEPT // len(open_dims)]:
            row[at] = size
            yield row


def _bulk_candidates(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[list[int]]:
    """Rows of sizes, drawn much as `_candidates` draws them."""
    import numpy as np

    rng, each = np.random.RandomState(0), np.arange(_BATCH)  # Its stream never changes.
    for _ in range(_ATTEMPTS // _BATCH):
        rows = np.tile(np.array(list(wanted.values()), dtype=float), (_BATCH, 1))
        shares = rng.randint(1, len(open_dims) + 1, _BATCH) / len(open_dims)
        for name in rng.permutation(open_dims).tolist():
            dim, at = domain.dims[name], list(wanted).index(name)
            power = np.exp2(rng.randint(0, dim.high.bit_length() + 1, _BATCH))
            one, other = rows[each, rng.randint(0, len(wanted), (2, _BATCH))]
            factor = np.array([1, 1, 2, 3, 4, 0])[rng.randint(0, 6, _BATCH)]
            related = one * np.where(factor, factor, other)
            uniform = np.floor(rng.random_sample(_BATCH) * (power + 1))
            sizes = np.choose(rng.randint(0, 3, _BATCH), [power, related, uniform])
            if dim.allowed:
                allowed = np.array(dim.allowed, dtype=float)
                sizes = allowed[np.searchsorted((allowed[1:] + allowed[:-1]) / 2, sizes)]
            changed = rng.random_sample(_BATCH) < shares
            rows[changed, at] = sizes.clip(dim.low, min(dim.high, 2**53))[changed]
        yield from rows.astype(np.int64).tolist()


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
