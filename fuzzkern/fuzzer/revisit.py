"""Cases that run the same code as a given one, in the forms in which a fault there shows best.

The case that first reaches rare code tends to be the cheapest that can: one row, a narrow dtype,
odd values. A wrong row stride, or a sum that loses digits, does not show on that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from fuzzkern.fuzzer.nominal import misfit, nominal_dtype
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.fuzzer.state import CaseRun, SearchState
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case, Recipe, Values

_CODE = (":if", ":else", ":trips:2", ":trips:many", ":trips:1")
_COMMON = 32
"""Code that is reached within this many cases is run by many of those that follow."""
_MOST_GROWTH = 8


def after_rare_code(state: SearchState, run: CaseRun) -> list[Case]:
    """A source of cases: `revisits` of one that passed, and was the first to run some code."""
    is_rare = state.cases > _COMMON and any(name.endswith(_CODE) for name in run.new_features)
    if not (is_rare and state.job["guided"] and run.verdict and not run.verdict.violations):
        return []
    return [case for case in revisits(run.case, state.domain) if case != run.case]


def revisits(case: Case, domain: Domain) -> Iterator[Case]:
    """Yields the case with ordinary values, the widest dtype, every gradient and no dim below 2,
    and then that with partial tiles, its largest dim being just past a power of two."""
    plain = replace(case, dtype=nominal_dtype(domain), grad=domain.grad, upstream=(Recipe(),))
    plain = replace(plain.brought_near(), same={})
    for name in plain.recipes():
        plain = plain.with_values(name, Values()) if domain.array(name).numeric else plain
    if misfit(plain, domain):
        return
    most, sizes = _MOST_GROWTH * max(domain.elements(case.dims), 2**10), cycle((2, 3))
    for name in (name for name in domain.free_dims if case.dims[name] < 2):
        wider = plain.with_dims({name: domain.dims[name].nearest(next(sizes))})
        if fits(domain, wider.dims, case.scalars) and domain.elements(wider.dims) <= most:
            plain = wider
    yield plain
    for name in sorted(domain.free_dims, key=lambda name: -plain.dims[name])[:1]:
        edge = plain.with_dims({name: 2 ** max((plain.dims[name] - 1).bit_length() - 1, 0) + 1})
        edge = edge if fits(domain, edge.dims, case.scalars) else plain
        for other in (n for n in domain.free_dims if edge.dims[n].bit_count() == 1):
            ragged = edge.with_dims({other: max(edge.dims[other] - 1, 3)})
            if fits(domain, ragged.dims, case.scalars) and domain.elements(ragged.dims) <= most:
                edge = ragged
        if edge != plain:
            yield edge
