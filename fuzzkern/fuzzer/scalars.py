"""Keeps drawn cases within a `where` that names scalar inputs, and takes some to its edge."""

from __future__ import annotations

from fuzzkern.fuzzer import sizes
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import DrawContext
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.model.case import Case

_EDGE_SHARE = 0.25
"""Under `k <= N`, chance alone would seldom draw k = N."""


def within_where(domain: Domain, drawing: DrawContext) -> Case | None:
    """The case, with what `where` names redrawn until it holds. None if that fails."""
    case, rng = drawing.case, drawing.rng
    if not domain.where_scalars:
        return case
    names = [name for name in domain.where_names if name in domain.free_dims] + domain.where_scalars
    for _ in range(sizes.ATTEMPTS):
        if sizes.fits(domain, case.dims, case.scalars):
            if rng.random() < _EDGE_SHARE:
                return _at_edge(domain, case, rng.choice(domain.where_scalars), rng.choice((1, -1)))
            return case
        if (name := rng.choice(names)) in domain.dims:
            given = [*case.dims.values(), *case.scalars.values()]
            others = [abs(number) for number in given if type(number) is int]
            size = draw_size(domain.dims[name], others, drawing.integers, rng)
            case = case.with_dims({name: size})
        else:
            recipe = domain.scalars[name].mutate(case.scalars[name], drawing._replace(case=case))
            case = case.with_recipe(name, recipe)
    return None


def _at_edge(domain: Domain, case: Case, name: str, direction: int) -> Case:
    """Moves an integer up or down to a value that is allowed, while the next is not."""
    spec, value = domain.scalars[name], case.scalars[name]
    if type(value) is not int or spec.labels:
        return case
    step = 1
    while step:
        further = value + direction * step
        if spec.allows(further) and domain.admits(case.dims, {**case.scalars, name: further}):
            value, step = further, step * 2
        else:
            step //= 2
    return case.with_recipe(name, value)
