"""The cases that every audit runs, those most likely to find a bug first. Most share one size,
since on a GPU every new size or dtype waits for the compiler."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values
from fuzzkern.model.dtypes import FLOATS
from fuzzkern.model.shapes import Dims
from fuzzkern.synth.plan import Plan

_FIRST, _LAST, _INSIDE = ((0, 1),) * 8, ((-1, 1),) * 8, ((5, 1),) * 8
_LONGEST = 2**17
_SECTION_ELEMENTS = 2**21


def ordinary(plan: Plan, domain: Domain, dims: Dims) -> Case:
    """A case of normally distributed values, in the declared dtype and layout."""
    return in_task(plan, nominal_case(domain), dims)


def in_task(plan: Plan, case: Case, dims: Dims) -> Case:
    """The case's values at `dims`, in the declared dtype and layout."""
    orders = {name: tuple(argument.order) for name, argument in plan.arguments.items()}
    tensors = {
        name: Recipe(Layout(order=orders.get(name, ())), recipe.values if recipe else Values())
        for name, recipe in case.tensors.items()
    }
    return replace(case, dims=dict(dims), dtype=plan.dtypes[0], tensors=tensors, same={})


def as_drawn(plan: Plan, case: Case) -> Case:
    for name in _free(plan):
        case = case.with_values(name, Values(plan.arguments[name].pattern))
    return case


def sections(plan: Plan, domain: Domain, base: Dims) -> Iterator[tuple[str, dict[str, int]]]:
    """Yields each reduced dim, with sizes at which it is as declared and the others are small."""
    for name in sorted(plan.sizes, key=lambda name: -plan.declared[name]):
        dims = {**base, name: plan.declared[name]}
        while domain.elements(dims) > _SECTION_ELEMENTS:
            halves = {n: domain.dims[n].nearest(max(size // 2, 2)) for n, size in dims.items()}
            if not (larger := [n for n in dims if n != name and halves[n] < dims[n]]):
                break
            largest = max(larger, key=dims.__getitem__)
            dims[largest] = halves[largest]
        if base[name] != dims[name] and domain.elements(dims) <= 2 * _SECTION_ELEMENTS:
            yield name, dims


def core(plan: Plan, domain: Domain, base: Case) -> Iterator[Case]:
    """Yields the cases that run even if they overrun the time budget."""
    yield as_drawn(plan, base)
    for mode in plan.training[1:]:
        yield replace(base, scalars={**base.scalars, "training": mode})
    yield _everywhere(plan, base, Values(scale=2.0**7))
    for name in _free(plan)[:1]:
        marks = (Mark("nan", _INSIDE), Mark("inf", _FIRST), Mark("-inf", _LAST))
        yield from (base.with_values(name, Values(marks=(mark,))) for mark in marks)
    for values in (Values("constant", scale=1e6), Values(scale=2.0**-20), Values(scale=0.0)):
        yield _everywhere(plan, base, values)
    for name in _free(plan)[:1]:  # Alone, since a sum of many is a normal number.
        lone = Mark(repr(_subnormal(base)), _INSIDE)
        yield _everywhere(plan, base, Values(scale=0.0)).with_values(
            name, Values(scale=0.0, marks=(lone,))
        )
    yield from _resized(domain, base, _odd(domain, base.dims))
    yield from _resized(domain, base, _odd(domain, dict.fromkeys(base.dims, 1)))
    yield _laid_out(plan, base, Layout(order=(1,), step=(2,)))
    yield from (replace(base, dtype=dtype) for dtype in plan.dtypes[1:2])


def further(plan: Plan, domain: Domain, base: Case, configs: int) -> Iterator[Case]:
    tiny = _subnormal(base)
    for values in (
        *(Values(pattern) for pattern in ("sparse", "integers", "cancel")),
        *(Values(scale=2.0**power) for power in (-4, 3, -10, 13)),
        *(Values(shift=1e3), Values(shift=-1e3), Values("constant", scale=tiny)),
    ):
        yield _everywhere(plan, base, values)
    for name in _free(plan)[1:]:
        marks = (Mark("nan", _INSIDE), Mark("inf", _FIRST))
        yield from (base.with_values(name, Values(marks=(mark,))) for mark in marks)
    for name, spec in domain.scalars.items():
        for label in spec.labels[1:]:
            yield replace(base, scalars={**base.scalars, name: label})
    for _, dims in sections(plan, domain, base.dims):
        # A long sum of normal values cancels, which hides missing terms inside its budget.
        yield from (as_drawn(plan, base.with_dims(dims)), base.with_dims(dims))
    small = {name: dim.nearest(max(2, dim.low + 1)) for name, dim in domain.dims.items()}
    for name in sorted(plan.sizes, key=lambda name: -plan.declared[name]):
        longer = domain.dims[name].nearest(min(2 * plan.declared[name], _LONGEST) + 1)
        yield from _resized(domain, base, small | {name: longer})
    yield _laid_out(plan, base, Layout(order=(1,)))
    yield from (replace(base, dtype=dtype) for dtype in plan.dtypes[2:])
    yield from (replace(base, config=config) for config in range(1, configs))
    yield from _resized(domain, base, {name: dim.low for name, dim in domain.dims.items()})
    yield _laid_out(plan, base, Layout(offset=1))


def rescaled(plan: Plan, case: Case) -> Iterator[Case]:
    """Yields the case with smaller and larger values, as a larger tensor's extremes would be."""
    for factor in (1 / 4, 4):
        scaled = case
        for name in _free(plan):
            if recipe := case.tensors.get(name):
                values = replace(recipe.values, scale=recipe.values.scale * factor)
                scaled = scaled.with_values(name, values)
        yield scaled


def _subnormal(case: Case) -> float:
    return FLOATS[case.dtype].smallest_normal / 2


def _free(plan: Plan) -> list[str]:
    return [n for n, arg in plan.arguments.items() if arg.shape is not None and not arg.derived]


def _everywhere(plan: Plan, case: Case, values: Values) -> Case:
    for name in _free(plan) or plan.arguments.keys() & case.tensors.keys():
        case = case.with_values(name, values)
    return case


def _laid_out(plan: Plan, case: Case, layout: Layout) -> Case:
    for name in plan.arguments.keys() & case.tensors.keys():
        case = case.with_layout(name, layout)
    return case


def _odd(domain: Domain, dims: Dims) -> dict[str, int]:
    """Odd sizes, each a little past half of its size in `dims`, and no two the same."""
    found: dict[str, int] = {}
    for name, dim in domain.dims.items():
        size = max(dims[name] // 2 + 1, dim.low + 2) | 1
        while size in found.values():
            size += 2
        found[name] = dim.nearest(size)
    return found


def _resized(domain: Domain, case: Case, dims: Dims) -> Iterator[Case]:
    if fits(domain, dims):
        yield case.with_dims(dims)
