"""Picks the clauses that describe the outcomes so far in the fewest bits."""

from __future__ import annotations

import functools
import heapq
import math
from typing import NamedTuple

from fuzzkern.model.predicate import Clause
from fuzzkern.triage.candidates import Table

_MOST_CLAUSES = 4
_BEAM = 10
"""Conjunctions of each length that are extended. The best single clause is often a chance one."""


class _Conjunction(NamedTuple):
    total: float
    """The bits of the clauses, and of the outcomes that they leave unexplained."""
    bits: float
    cases: int
    clauses: tuple[Clause, ...]


def best_clauses(table: Table) -> tuple[Clause, ...]:
    """No clause at all, if none says more about the outcomes than it costs."""
    candidates, failing = table.candidates(), table.failing
    failures = failing.bit_count()

    def unexplained(cases: int) -> float:
        inside, failed = cases.bit_count(), (cases & failing).bit_count()
        if failed * table.size < failures * inside:  # These are the cases that tend to pass.
            return math.inf
        return _outcome_bits(failed, inside) + _outcome_bits(failures - failed, table.size - inside)

    everything = (1 << table.size) - 1
    beam = [best := _Conjunction(unexplained(everything), 0.0, everything, ())]
    for _ in range(_MOST_CLAUSES):
        longer: dict[int, _Conjunction] = {}
        for _, spent, held, clauses in beam:
            for clause, cases, price in candidates:
                both, bits = held & cases, spent + price
                if both != held and bits < min(
                    best.total, longer[both].bits if both in longer else math.inf
                ):
                    longer[both] = _Conjunction(
                        bits + unexplained(both), bits, both, (*clauses, clause)
                    )
        # Half of the beam is kept for conjunctions that lose few failures, as a first clause must.
        beam = heapq.nsmallest(_BEAM // 2, longer.values(), key=lambda each: each.total)
        beam += heapq.nsmallest(
            _BEAM // 2,
            (each for each in longer.values() if each not in beam),
            key=lambda each: each.total + 4 * (failing & ~each.cases).bit_count(),
        )
        best = min([best, *beam], key=lambda each: each.total)
    return tuple(sorted(best.clauses, key=lambda c: (c.terms, c.modulus, c.test != ">", str(c))))


@functools.lru_cache(maxsize=2**16)
def _outcome_bits(failed: int, runs: int) -> float:
    """The length of a code that says which of so many cases failed. All or none costs least."""
    if failed in (0, runs):
        return 0.0
    return math.log2(runs * math.comb(runs, failed))
