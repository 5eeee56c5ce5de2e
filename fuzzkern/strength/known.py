"""Cases that the unchanged kernels have run, and the order in which to try them on a mutant."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case

T = TypeVar("T")
_MOST_CASES = 256
_CPU_BATCH, _GPU_BATCH = 8, 16


@dataclass(frozen=True)
class Known:
    case: str
    features: Sequence[str]
    traits: Sequence[str]
    """Those of its inputs; see `traits`."""
    dtype: str
    builds: Mapping[str, str]
    """By kernel: a text that is much the same for launches that share a compiled build."""
    cost: float
    passed: bool

    def tags(self) -> set[str]:
        """What it has that another case may lack. A fault may show in one dtype only."""
        plain = {*self.features, *self.traits}
        return plain | {f"{tag} in {self.dtype}" for tag in plain}


def traits(case: Case, domain: Domain) -> list[str]:
    """Properties of the inputs that a fault may need, whatever code they reach."""
    found = [f"{aspect} {n}" for aspect, names in aspects(case, domain).items() for n in names]
    found += (f"{n}={value!r}" for n, value in case.scalars.items() if domain.inputs[n].labels)
    sizes = {name: case.dims[name] for name in domain.free_dims}
    found += (f"{name} > 1" for name, size in sizes.items() if size > 1)
    found += (f"{name} ragged" for name, size in sizes.items() if size.bit_count() > 1)
    found += (f"{name} < 8^{size.bit_length() // 3 + 1}" for name, size in sizes.items())
    pairs = itertools.permutations(sizes.items(), 2)
    return found + [f"{a} > {b} > 1" for (a, first), (b, second) in pairs if first > second > 1]


def batches(known: Sequence[Known], kernels: Collection[str], compiled: bool) -> list[list[str]]:
    """Orders the cases so that each adds most to those before it, for what it costs.

    If the mutant's `kernels` are `compiled`, the cases of a batch share their builds.
    """
    passed = [case for case in known if case.passed]
    tags = {case.case: (case, case.tags()) for case in passed or known}

    def ordered(cases: Iterable[str]) -> Iterator[str]:
        return _greedy({c: tags[c][1] for c in cases}, lambda c: max(tags[c][0].cost, 1) ** 0.25)

    if not compiled:
        cases = [*itertools.islice(ordered(tags), _MOST_CASES)]
        return [cases[at : at + _CPU_BATCH] for at in range(0, len(cases), _CPU_BATCH)]
    groups: dict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for text, (case, _) in tags.items():
        groups[tuple(sorted(b for b in case.builds.items() if b[0] in kernels))].append(text)
    unions = {key: set().union(*(tags[c][1] for c in group)) for key, group in groups.items()}
    chosen = _greedy(unions, lambda key: max(len(key), 1) ** 0.5)
    return [
        [*itertools.islice(ordered(groups[key]), _GPU_BATCH)]
        for key in itertools.islice(chosen, _MOST_CASES // _GPU_BATCH)
    ]


def _greedy(items: Mapping[T, set[str]], cost: Callable[[T], float]) -> Iterator[T]:
    """Yields all the items, each time that with the most tags not yet seen for its cost."""
    keys, seen = list(items), set[str]()
    heap = [(-len(items[key]) / cost(key), at) for at, key in enumerate(keys)]
    heapq.heapify(heap)
    while heap:
        _, at = heapq.heappop(heap)
        now = -len(items[keys[at]] - seen) / cost(keys[at]), at
        if heap and now > heap[0]:  # Its worth was out of date.
            heapq.heappush(heap, now)
        else:
            seen |= items[keys[at]]
            yield keys[at]
