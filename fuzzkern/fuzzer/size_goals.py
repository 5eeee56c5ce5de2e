"""The sizes that a run aims at apart from its search: corners, listed values and ranges' ends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fuzzkern.fuzzer import declared
from fuzzkern.fuzzer.sizes import MAX_ELEMENTS
from fuzzkern.harness.domain import Domain
from fuzzkern.model.layouts import FAR
from fuzzkern.model.shapes import Dims

JUST_FAR = FAR + FAR // 8
"""Elements of the cheapest tensor in which int32 offsets overflow, with room for coarse dims."""
_SELDOM_DRAWN = 2**16
"""The search draws a case with more elements too seldom to count on it."""
_MOST_COMBINATIONS = 256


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
    """The JSON of a seed or a stored case with these sizes, if it is that case which is to run."""

    @property
    def name(self) -> str:
        return declared.name_of(self.fixed)

    def is_met_by(self, dims: Dims) -> bool:
        return bool(self.fixed) and not self.start and self.fixed.items() <= dims.items()


def goals(domain: Domain) -> list[Goal]:
    """In the order in which to try them: one large case meets many goals."""
    required = [Goal(dims, 0, True, True) for dims in declared.beyond_the_search(domain)]
    corner = {name: dim.high for name, dim in domain.dims.items()}
    found = [Goal(ceiling=JUST_FAR), *required, Goal(ceiling=math.inf)]
    if domain.admits(corner):
        found += [Goal({name: corner[name] for name in domain.free_dims})]
    found += (Goal(end, 0, _elements(domain, end) > MAX_ELEMENTS) for end in _ends(domain))
    seldom = (d for d in declared.combinations(domain) if _elements(domain, d) > _SELDOM_DRAWN)
    largest = sorted(seldom, key=lambda dims: -_elements(domain, dims))[:_MOST_COMBINATIONS]
    return found + [Goal(dims) for dims in largest if declared.is_possible(domain, dims, draws=50)]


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
