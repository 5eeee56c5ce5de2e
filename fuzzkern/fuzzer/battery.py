"""Fixed sets of cases: each aspect once, on a case that is otherwise ordinary."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import garbage
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values
from fuzzkern.model.dtypes import FLOATS, is_float8

_EDGES = (((0, 1),) * 8, ((-1, 1),) * 8)
_MASKS = (((1, 2**31),), ((0, -1),), ((0, 16),), (None, (0, 1)))
"""All but the first of each row, all but its last, its first block, and a whole row."""
_PATTERNS = (
    *(Values(scale=2.0**7), Values(scale=2.0**-12), Values(shift=1e3)),
    *(Values(pattern) for pattern in ("constant", "cancel", "onehot", "integers")),
)


def carry_sweep(case: Case, domain: Domain) -> Iterator[Case]:
    """Variants of a case in which a kernel's loop first repeats, to test the state it carries."""
    plain = replace(case, tensors=nominal_case(domain).tensors, same={}, upstream=(Recipe(),))
    numeric = {n: spec for n, spec in domain.arrays.items() if spec.numeric}
    for name in sorted(numeric, key=lambda n: -math.prod(domain.shape(n, case.dims)))[:1]:
        yield plain.with_values(name, Values(shift=1e3))
        for mark in (Mark("-inf", ((0, -1),)), Mark("nan", _EDGES[0]), Mark("100.0", _EDGES[1])):
            if numeric[name].admits(float(mark.value)):
                yield plain.with_values(name, Values(marks=(mark,)))


def battery(domain: Domain) -> Iterator[Case]:
    """The cases that `verify` runs before any random ones."""
    nominal = nominal_case(domain)
    for dtype in domain.dtypes:
        ordinary = replace(nominal, dtype=dtype)
        yield ordinary
        for name in nominal.recipes():
            yield ordinary.with_values(name, Values("uniform"))
    for name in nominal.recipes():
        spec = domain.array(name)
        for layout in spec.simple_layouts(pad=3):
            if layout not in (Layout(), Layout(offset=16)):
                yield nominal.with_layout(name, layout)
        if spec.numeric:
            yield from (nominal.with_values(name, v) for v in _values(spec, nominal.dtype))
    yield from garbage.each_kind(nominal, domain.arrays)
    for name in domain.free_dims:
        dim = domain.dims[name]
        others = {other: domain.dims[other].nearest(2) for other in domain.free_dims}
        for size in dict.fromkeys((dim.low, dim.nearest(1), dim.nearest(67), dim.high)):
            options = (nominal.with_dims(rest | {name: size}) for rest in (others, {}))
            if case := next((option for option in options if fits(domain, option.dims)), None):
                yield from (replace(case, dtype=dtype) for dtype in domain.dtypes)
                if size == dim.high:
                    yield from _positive_float8(case, domain)


def _positive_float8(case: Case, domain: Domain) -> Iterator[Case]:
    """A tensor core truncates its sums of float8 products, which adds up only if signs agree."""
    for dtype in domain.dtypes:
        names = [name for name, spec in domain.arrays.items() if is_float8(spec.dtype or dtype)]
        if len(names) > 1:
            positive = dict.fromkeys(names, Recipe(values=Values("uniform")))
            yield replace(case, dtype=dtype, tensors={**case.tensors, **positive})


def _values(spec: ArrayInput, dtype: str) -> Iterator[Values]:
    yield from _PATTERNS
    if limits := FLOATS.get(spec.dtype or dtype):
        yield Values("constant", scale=limits.smallest_normal / 2)
        for special in ("nan", "inf", "-inf"):
            if spec.admits(float(special)):
                boxes = (*_EDGES, *(_MASKS if special in spec.special else ()))
                yield from (Values(marks=(Mark(special, box),)) for box in boxes)
