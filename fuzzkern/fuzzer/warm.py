"""Moves a case that waits for the compiler to a structure whose kernels are compiled already."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.fuzzer.state import CaseRun, SearchState
from fuzzkern.model.case import Case, Recipe
from fuzzkern.model.shapes import Dim

_MOST_KEPT = 256
_COMPARED = 16
_ALIGNMENT = 16
"""Triton has separate builds for an integer that is a multiple of this, and for one that is 1."""
_MOST_GROWTH = 4
"""In elements. The cost model has accepted the case at its own size only."""


class WarmNeighbours:
    """A source of cases. It keeps the search judging while the compiler is behind."""

    def __init__(self, state: SearchState) -> None:
        self._state = state
        self._warm: dict[tuple[object, ...], Case] = {}
        """The latest judged case for each dtype and order of magnitude of the dims."""
        self._next: dict[str, list[Case]] = {}
        """For each case given out and not yet run, what to try if it is cold too."""

    def after(self, run: CaseRun) -> Iterator[Case]:
        """For a cold case, its values on a warm one's dtype and layouts: first at about its own
        size, so that large cases stay large, and if that is cold too, at the warm one's."""
        state, case = self._state, run.case
        options = self._next.pop(run.text, None)
        if state.job["may_compile"]:
            return
        has_passed = run.verdict and run.verdict.outcome == "judged" and not run.verdict.violations
        if has_passed and not case.is_far:
            self._keep(case)
        if not run.is_cold or run.start or state.costs.is_long_shot(case):
            return
        if options := self._neighbours(case) if options is None else options:
            self._next[options[0].dumps()] = options[1:]
            yield options[0]

    def _keep(self, case: Case) -> None:
        kind = case.dtype, *(size.bit_length() for size in case.dims.values())
        self._warm.pop(kind, None)
        self._warm[kind] = case
        if len(self._warm) > _MOST_KEPT:
            del self._warm[next(iter(self._warm))]

    def _neighbours(self, cold: Case) -> list[Case]:
        domain, kept = self._state.domain, list(self._warm.values())
        most = _MOST_GROWTH * domain.elements(cold.dims)
        sample = self._state.rng.sample(kept, min(len(kept), _COMPARED))
        if not (small := [case for case in sample if domain.elements(case.dims) <= most]):
            return []
        warm = min(small, key=lambda case: _distance(cold, case))
        exact = replace(warm, seed=cold.seed, garbage=cold.garbage)
        for name in cold.recipes().keys() & warm.recipes().keys():
            # A stride past 2^31 is drawn too seldom to be lost.
            own = cold.recipes()[name]
            layout = replace(warm.recipes()[name].layout, far=own.layout.far)
            exact = exact.with_recipe(name, Recipe(layout, own.values))
        cuts = {name: own for name, own in cold.cuts.items() if own and warm.cuts[name] is not None}
        exact = replace(exact, cuts={**warm.cuts, **cuts})
        dims = {
            name: _like(domain.dims[name], cold.dims[name], size)
            for name, size in warm.dims.items()
        }
        resized = [exact.with_dims(dims)] * (dims != warm.dims and domain.elements(dims) <= most)
        return [
            case
            for case in (*resized, exact)
            if sizes.fits(domain, case.dims, case.scalars) and not misfit(case, domain)
        ]


def _distance(cold: Case, warm: Case) -> float:
    octaves = (math.log2((size + 1) / (warm.dims[name] + 1)) for name, size in cold.dims.items())
    return sum(map(abs, octaves)) + (cold.dtype != warm.dtype)


def _like(dim: Dim, size: int, warm: int) -> int:
    """A size near `size` that is 1, or a multiple of 16, only if `warm` is."""
    if dim.allowed or 1 in (size, warm):
        return warm
    if warm % _ALIGNMENT == 0:
        return dim.nearest(size + -size % _ALIGNMENT)
    return dim.nearest(size - 1) if size % _ALIGNMENT == 0 else size
