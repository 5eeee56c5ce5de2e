"""Looks for dims that a `where` admits only rarely, and gives up within a second or two.

The number of tries is fixed, and not their time, so that every process gets the same answer.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import base
from fuzzkern.model import shapes
from fuzzkern.model.shapes import Dims

_CLIMBING_TRIES = 50_000
_LARGEST_COMMON_SIZE = 128
_FEWEST_BATCHES, _MOST_BATCHES = 8, 20
_BATCH = 10_000
_BULK_SIZES = 1_000_000
"""Over all rows, so that many dims take no longer to refuse than a few."""
_STYLES = (
    (0.5, (0.3, 0.4, 0.3), 62),
    (1.0, (0.0, 0.0, 1.0), 62),
    (1.0, (0.1, 0.2, 0.7), 5),
    (0.9, (0.4, 0.4, 0.2), 62),
)
"""For a batch: the share of the dims that change; the odds of a power of two, of a multiple of
another dim, and of any size; and the largest exponent. Equations hold most often at small sizes."""
_FOLDERS = tuple(map(os.path.dirname, (__file__, base.__file__, shapes.__file__)))
"""Our code that `Domain.admits` runs, whose steps do not count as progress in `where`."""


def rarely_admitted(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[dict[str, int]]:
    """Admissible dims that differ from `wanted` in as few of `open_dims` as they need to."""
    if domain.where and (climbed := _climb(domain, wanted, open_dims)):
        yield _brought_near(domain, climbed, wanted)
        return
    alike = (
        [domain.dims[name].nearest(size) if name in open_dims else wanted[name] for name in wanted]
        for size in range(_LARGEST_COMMON_SIZE, -1, -1)
    )
    for row in itertools.chain(alike, _bulk_candidates(domain, wanted, open_dims)):
        if _admits(domain, dims := dict(zip(wanted, row, strict=True))):
            yield _brought_near(domain, dims, wanted)


def _admits(domain: Domain, dims: Dims) -> bool:
    """`Domain.admits`, but it asks `where` first, which costs much less than the shapes do."""
    try:
        if domain.where and not domain.where(dims):
            return False
    except HarnessError:
        pass  # It need not be defined for dims that the shapes rule out.
    return domain.admits(dims)


def _brought_near(domain: Domain, dims: dict[str, int], wanted: Dims) -> dict[str, int]:
    """Moves each dim back to its wanted size, if the domain admits that."""
    for name, size in wanted.items():
        if domain.admits(nearer := dims | {name: size}):
            dims = nearer
    return dims


def _climb(domain: Domain, wanted: Dims, open_dims: list[str]) -> dict[str, int] | None:
    """Changes one dim at a time, and keeps a change that makes `where` run further.

    Each condition of `a and b and c` is then met in turn, and not all of them by one chance.
    """
    steps = 0

    def count(frame: FrameType, event: str, _: object) -> Callable[..., Any] | None:
        nonlocal steps
        if event == "call" and frame.f_code.co_filename.startswith(_FOLDERS):
            return None
        frame.f_trace_opcodes, steps = True, steps + 1
        return count

    dims, furthest, outer = dict(wanted), 0, sys.gettrace()
    changes: Iterator[dict[str, int]] = itertools.chain([{}], _changes(domain, open_dims))
    sys._getframe().f_trace_opcodes = True  # Python 3.12.0 sends none unless this comes first.
    sys.settrace(count)
    try:
        for _ in range(_CLIMBING_TRIES):
            if (change := next(changes, None)) is None:
                break
            steps = 0
            if _admits(domain, tried := dims | change):
                return tried
            if steps > furthest:
                dims, furthest, changes = tried, steps, _changes(domain, open_dims)
    finally:
        sys.settrace(outer)
    return None


def _changes(domain: Domain, open_dims: list[str]) -> Iterator[dict[str, int]]:
    """One dim and a size for it. Powers of two come first, and then every size from the least."""

    def of(name: str) -> Iterator[dict[str, int]]:
        dim = domain.dims[name]
        powers = (dim.nearest(2**bits) for bits in range(dim.high.bit_length() + 1))
        sizes = dim.allowed or itertools.chain(powers, range(dim.low, dim.high + 1))
        return ({name: size} for size in sizes)

    for changes in itertools.zip_longest(*map(of, open_dims)):
        yield from filter(None, changes)


def _bulk_candidates(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[list[int]]:
    """Rows of sizes, in the order of `wanted`."""
    import numpy as np

    rng, each = np.random.RandomState(0), np.arange(_BATCH)  # Its stream never changes.
    batches = min(max(_BULK_SIZES // len(wanted) // _BATCH, _FEWEST_BATCHES), _MOST_BATCHES)
    for batch in range(batches):
        rows = np.tile(np.array(list(wanted.values()), dtype=float), (_BATCH, 1))
        share, odds, top = _STYLES[batch % len(_STYLES)]
        for name in rng.permutation(open_dims).tolist():
            dim, at = domain.dims[name], list(wanted).index(name)
            power = np.exp2(rng.randint(0, min(dim.high.bit_length(), top) + 1, _BATCH))
            one, other = rows[each, rng.randint(0, len(wanted), (2, _BATCH))]
            factor = np.array([1, 1, 2, 3, 4, 0])[rng.randint(0, 6, _BATCH)]
            related = one * np.where(factor, factor, other)
            uniform = dim.low + np.floor(rng.random_sample(_BATCH) * (power + 1))
            sizes = np.choose(rng.choice(3, _BATCH, p=odds), [power, related, uniform])
            if dim.allowed:
                allowed = np.array(dim.allowed, dtype=float)
                sizes = allowed[np.searchsorted((allowed[1:] + allowed[:-1]) / 2, sizes)]
            changed = rng.random_sample(_BATCH) < share
            rows[changed, at] = sizes.clip(dim.low, min(dim.high, 2**53))[changed]
        yield from rows.astype(np.int64).tolist()
