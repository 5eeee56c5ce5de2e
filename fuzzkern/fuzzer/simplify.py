"""Simpler versions of a case, shape aside. Each function offers the boldest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzkern.fuzzer.aspects import magnitudes
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.declarations import IndexInput, TensorInput
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values

Pass = Callable[[Case, Domain], Iterator[Case]]
_LAYOUTS = (
    *(Layout(), Layout(offset=16), Layout(offset=1), Layout(order=(1,))),
    *(Layout(pad=(1,)), Layout(step=(2,)), Layout(broadcast=(0,))),
)
"""Simplest first. An offset comes before a pad, which also misaligns rows."""
_LARGE = 1e4
_COARSE_BITS = 2


def to_nominal(case: Case, domain: Domain) -> Iterator[Case]:
    plain = replace(nominal_case(domain), dims=case.dims, seed=case.seed)
    for candidate in (plain, replace(plain, dtype=case.dtype)):
        if replace(candidate, grad=case.grad) == case and case.grad in ((), domain.grad):
            return
        yield candidate


def settings(case: Case, domain: Domain) -> Iterator[Case]:
    nominal = nominal_case(domain)
    if case.grad:
        yield replace(case, grad=(), upstream=nominal.upstream)
        yield replace(case, grad=domain.grad)
        if len(case.upstream) > 1:
            yield from (replace(case, upstream=(own or Recipe(),)) for own in case.upstream)
        if None in case.upstream:
            yield replace(case, upstream=tuple(own or Recipe() for own in case.upstream))
    yield replace(case, dtype=nominal.dtype)
    if case.dtype != nominal.dtype:  # Perhaps a narrow dtype only serves to make values equal.
        yield _coarse(replace(case, dtype=nominal.dtype), domain)
    yield replace(case, same={})
    for second, first in case.same.items():  # Perhaps only the equal values matter.
        if shared := case.tensors[first]:
            equal = replace(shared, values=replace(shared.values, pattern="constant"))
            yield replace(case, same={}).with_recipe(second, shared)
            yield replace(case, same={}).with_recipe(second, equal).with_recipe(first, equal)
    yield from (replace(case, config=config) for config in range(min(case.config, 4)))
    yield from (case.with_recipe(n, Recipe()) for n, own in case.tensors.items() if own is None)
    yield from (case.with_recipe(name, Recipe()) for name in case.same)
    for name, value in case.scalars.items():
        if value != nominal.scalars[name]:
            yield replace(case, scalars={**case.scalars, name: nominal.scalars[name]})
    for name, cuts in case.cuts.items():
        fewer = [(*cuts[:at], *cuts[at + 1 :]) for at in range(len(cuts))] if cuts else []
        yield from (replace(case, cuts={**case.cuts, name: own}) for own in [(), *fewer])


def layouts(case: Case, domain: Domain) -> Iterator[Case]:
    for name, recipe in case.recipes().items():
        own = recipe.layout
        yield case.with_layout(name, Layout())
        if own.broadcast:  # Perhaps only the repeated values matter.
            tied = replace(recipe.values, tied=own.broadcast)
            yield case.with_recipe(name, Recipe(replace(own, broadcast=()), tied))
        simpler = _LAYOUTS[: _LAYOUTS.index(own)] if own in _LAYOUTS else _LAYOUTS
        if domain.arrays.get(name, domain.upstream).contiguous:
            simpler = tuple(layout for layout in simpler if layout == Layout(offset=layout.offset))
        yield from (case.with_layout(name, layout) for layout in simpler)
        for field, default in vars(Layout()).items():
            yield case.with_layout(name, replace(own, **{field: default}))


def values(case: Case, domain: Domain) -> Iterator[Case]:
    """Removes one oddity, or trades it for a more ordinary one."""
    for name, recipe in case.recipes().items():
        own = recipe.values
        options = [Values()]
        if not isinstance(domain.arrays.get(name), IndexInput) and own != Values(scale=own.scale):
            size = max(magnitudes(own), default=1.0)
            options += [Values(scale=size)]
            if size > 1 and own != Values(shift=own.shift):
                options += [Values(shift=size)]
        options += [replace(own, marks=own.marks[:at] + own.marks[at + 1 :]) for at in _each(own)]
        options += [replace(own, pattern="normal", axis=0), replace(own, scale=1.0)]
        options += [replace(own, tied=()), replace(own, bits=None)]
        options += [replace(own, shift=shift) for shift in (0.0, *_towards_one(own.shift))]
        for at in _each(own):
            if math.isinf(value := float(own.marks[at].value)):
                options.append(_with_mark(own, at, value=repr(math.copysign(_LARGE, value))))
        yield from (case.with_values(name, option) for option in options)


def scalars_rounded(case: Case, domain: Domain) -> Iterator[Case]:
    for name, value in case.scalars.items():
        low, high = (
            getattr(domain.scalars[name], "low", 1),
            getattr(domain.scalars[name], "high", 0),
        )
        ordinary = nominal_case(domain).scalars[name]
        if isinstance(value, int | float) and low <= high and value != ordinary:
            assert isinstance(ordinary, int | float)
            if isinstance(value, int):
                gap = int(value - ordinary)
                options: list[float] = [value - int(gap / 2**k) for k in range(1, gap.bit_length())]
                options += [value - (gap > 0) + (gap < 0)]
            else:
                options = [float(f"{value:.{digits}g}") for digits in (1, 2, 3)]
            allowed = (option for option in options if low <= option <= high)
            yield from (replace(case, scalars={**case.scalars, name: own}) for own in allowed)


def magnitudes_reduced(case: Case, domain: Domain) -> Iterator[Case]:
    for name, recipe in case.recipes().items():
        own = recipe.values
        options = [replace(own, scale=scale) for scale in _towards_one(own.scale)]
        for at, mark in enumerate(own.marks):
            options += [_with_mark(own, at, value=repr(v)) for v in _towards_one(float(mark.value))]
            options += [_with_mark(own, at, box=box) for box in _smaller_boxes(mark)]
        yield from (case.with_values(name, option) for option in options)


def readable(case: Case, domain: Domain) -> Iterator[Case]:
    """Ones read better than noise. They are less ordinary, so this runs once causes are known."""
    for name, recipe in case.recipes().items():
        if recipe.values.pattern == "normal":
            yield case.with_values(name, replace(recipe.values, pattern="constant"))


REMOVALS: tuple[Pass, ...] = (to_nominal, settings, layouts, values)
"""These may turn one symptom of a bug into another: a dropped NaN into a dropped number."""
REDUCTIONS: tuple[Pass, ...] = (magnitudes_reduced, scalars_rounded)


def _coarse(case: Case, domain: Domain) -> Case:
    for name, recipe in case.recipes().items():
        if isinstance(domain.arrays.get(name), TensorInput):
            case = case.with_values(name, replace(recipe.values, bits=_COARSE_BITS))
    return case


def _each(own: Values) -> range:
    return range(len(own.marks))


def _with_mark(own: Values, at: int, **changes: object) -> Values:
    changed = replace(own.marks[at], **changes)  # type: ignore[arg-type]
    return replace(own, marks=(*own.marks[:at], changed, *own.marks[at + 1 :]))


def _towards_one(value: float) -> list[float]:
    if not 0 < abs(value) < math.inf:
        return []
    exponent = math.log2(abs(value))
    shares = dict.fromkeys(int(exponent * share) for share in (0.25, 0.5, 0.75))
    return [math.copysign(2.0**power, value) for power in shares if abs(power) < abs(exponent)]


def _smaller_boxes(mark: Mark) -> Iterator[tuple]:
    """Marks at an edge stay there however the dims shrink."""
    for at, span in enumerate(mark.box):
        if span is not None and span not in ((0, 1), (-1, 1)):
            shorter = [(span[0], span[1] // 2)] if 1 < span[1] < 2**31 else []
            shorter += [(0, -1)] if span[0] == 0 and span[1] > 1 else []
            for simpler in ((0, 1), (-1, 1), *shorter):
                yield (*mark.box[:at], simpler, *mark.box[at + 1 :])
