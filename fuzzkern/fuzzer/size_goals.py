"""The sizes that a run aims at apart from its search: corners, listed values and ranges' ends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from fuzzkern.fuzzer import declared
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.sizes import MAX_ELEMENTS, fits
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.array import ITEM_SIZES
from fuzzkern.model.case import Layout
from fuzzkern.model.layouts import FAR
from fuzzkern.model.shapes import Dims

JUST_FAR = FAR + FAR // 8
"""Elements of the cheapest tensor in which int32 offsets overflow, with room for coarse dims."""
_SELDOM_DRAWN = 2**16
"""The search draws a case with more elements too seldom to count on it."""
_MOST_COMBINATIONS = 256
_FIRST_FAR, _FAR_ROWS = 4, 5


@dataclass(frozen=True)
class Goal:
    """Sizes for some dims. The others are as large as `ceiling` and the memory allow."""

    fixed: Mapping[str, int] = field(default_factory=dict)
    ceiling: float = 0
    """The most elements of one tensor. With 0, the other dims are small."""
    is_named: bool = False
    """Whether the summary names it until it has been run."""
    is_required: bool = False
    """Whether these are listed sizes that only a large case can have."""
    start: str = ""
    """The JSON of the case to run, if the goal is just that one, as for a seed."""
    label: str = ""
    """What the summary calls it, if not its sizes."""

    @property
    def name(self) -> str:
        return self.label or declared.name_of(self.fixed)

    @property
    def is_free(self) -> bool:
        """Whether it prescribes nothing, so that a smaller case will do if one is too large."""
        return not (self.fixed or self.start)

    def is_met_by(self, dims: Dims) -> bool:
        return bool(self.fixed) and not self.start and self.fixed.items() <= dims.items()


def goals(domain: Domain) -> list[Goal]:
    """In the order in which to try them: one large case meets many goals."""
    required = [Goal(dims, 0, True, True) for dims in declared.beyond_the_search(domain)]
    far = [*_far_strides(domain)]
    corner = {name: dim.high for name, dim in domain.dims.items()}
    found = [Goal(ceiling=JUST_FAR), *required, *far[:_FIRST_FAR], Goal(ceiling=math.inf)]
    if domain.admits(corner):
        found += [Goal({name: corner[name] for name in domain.free_dims})]
    found += (Goal(end, 0, _elements(domain, end) > MAX_ELEMENTS) for end in _ends(domain))
    seldom = (d for d in declared.combinations(domain) if _elements(domain, d) > _SELDOM_DRAWN)
    largest = sorted(seldom, key=lambda dims: -_elements(domain, dims))[:_MOST_COMBINATIONS]
    found += (Goal(dims) for dims in largest if declared.is_possible(domain, dims, draws=50))
    return found + far[_FIRST_FAR:]


def _far_strides(domain: Domain) -> Iterator[Goal]:
    """A small case for each axis of each tensor that may have a stride past 2^31, outer ones first.

    On a GPU the search can afford few of these, and has to compile each.
    """
    usual = replace(nominal_case(domain), dtype=narrowest_dtype(domain))
    roomy = {name: dim.nearest(_FAR_ROWS) for name, dim in domain.dims.items()}
    cases = [c for c in (usual, usual.with_dims(roomy)) if fits(domain, c.dims)]
    ranks = {name: len(spec.shape) for name, spec in domain.arrays.items() if not spec.parameter}
    ranks |= {"upstream.0": 2} if domain.grad else {}
    for depth in range(max(ranks.values(), default=0)):
        for name, axis in ((n, rank - 1 - depth) for n, rank in ranks.items() if rank > depth):
            if domain.array(name).allowed_layout(layout := Layout(far=axis)) != layout:
                continue
            options = (case.with_layout(name, layout) for case in cases)
            if case := next((c for c in options if "far" in aspects(c, domain)), None):
                yield Goal(start=case.dumps(), label=f"a stride past 2^31 in {name}")


def narrowest_dtype(domain: Domain) -> str:
    """The dtype in which most elements fit. float8 counts as a half, since few kernels want it."""
    return min(domain.dtypes, key=lambda dtype: max(ITEM_SIZES[dtype], 2))


def _ends(domain: Domain) -> Iterator[dict[str, int]]:
    """The least and the greatest size of each range that `where` allows, or nearly so."""
    ranges = {name: domain.dims[name] for name in domain.free_dims if not domain.dims[name].allowed}
    for upper in (True, False):
        for name, dim in ranges.items():
            end, way = (dim.high, -1) if upper else (dim.low, 1)
            rounded = (-way * (-way * end // 2**power) * 2**power for power in range(11))
            sizes = (size for size in dict.fromkeys(rounded) if size in dim)
            possible = (n for n in sizes if declared.is_possible(domain, {name: n}, draws=200))
            if (size := next(possible, None)) is not None:
                yield {name: size}


def _elements(domain: Domain, fixed: Dims) -> int:
    return domain.elements(declared.least_dims(domain, 1) | dict(fixed))
