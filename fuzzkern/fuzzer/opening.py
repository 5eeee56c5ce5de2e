"""The first cases of a timed search. Each is unusual in several ways, so common bugs show at once.

Drawn cases have one or two aspects each, so that none masks another, and take tens of cases to get
round the same ones. Whatever is masked here is left to them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import NamedTuple

from fuzzkern.fuzzer import mutate, sizes
from fuzzkern.fuzzer.nominal import misfit, nominal_case
from fuzzkern.fuzzer.scalars import within_where
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case, Layout, Mark, Values
from fuzzkern.model.shapes import Dims

_ELEMENTS = 2**15
"""What a case may have, or twice as many as the nominal one if that is more."""
_PRODUCT_ON_A_CPU = 2**14
"""Of all dims. The interpreter's time follows the number of programs, and not of elements."""
_LONGEST = 4099
_RAGGED = (67, 35, 19, 41, 5)
_LAST, _ROW = ((-1, 1),) * 8, (None, *((0, 1),) * 7)


def _ragged(domain: Domain, turn: int) -> Dims:
    """Sizes that differ from one another, and leave a partial tile."""
    dims = {}
    for position, (name, dim) in enumerate(domain.dims.items(), start=turn):
        size = min(_RAGGED[position % len(_RAGGED)], max((dim.high - 1) | 1, 2))
        dims[name] = dim.allowed[turn % len(dim.allowed)] if dim.allowed else dim.nearest(size)
    return dims


def _least(domain: Domain, turn: int) -> Dims:
    return {name: dim.low for name, dim in domain.dims.items()}


def _long(rank: int, domain: Domain, turn: int) -> Dims:
    """The dim with the largest range, or the next, is long. The others are short."""
    dims = {name: dim.nearest(3) for name, dim in domain.dims.items()}
    longest = sorted(dims, key=lambda name: -domain.dims[name].high)[rank : rank + 1]
    return dims | {name: domain.dims[name].nearest(_LONGEST) for name in longest}


class _Row(NamedTuple):
    dims: Callable[[Domain, int], Dims]
    is_narrow: bool
    """Whether it takes one of the dtypes other than the nominal one."""
    layout: Layout = Layout()
    values: Values = Values()
    """For every tensor. Marks go into every second one."""


_ROWS = (
    _Row(_ragged, True, Layout(pad=(3,), offset=1), Values("uniform")),
    _Row(_ragged, False, Layout(order=(1,)), Values(scale=2.0**7)),
    _Row(_least, False),
    _Row(partial(_long, 0), True, values=Values("uniform", scale=2.0**7)),
    _Row(_ragged, False, Layout(step=(2,)), Values(scale=2.0**-12, marks=(Mark("0.0", _ROW),))),
    _Row(partial(_long, 1), False, Layout(offset=1), Values(shift=1e3)),
    _Row(_ragged, False, values=Values(marks=(Mark("nan", _LAST),))),
    _Row(_ragged, True, Layout(broadcast=(1,)), Values(marks=(Mark("-inf", _ROW),))),
)


def opening(at: mutate.Context, on_cpu: bool = False) -> Iterator[Case]:
    """Choices take their values in turn. Other inputs that are no tensors are drawn as usual."""
    domain, nominal = at.domain, nominal_case(at.domain)
    narrow = cycle([dtype for dtype in domain.dtypes if dtype != nominal.dtype] or domain.dtypes)
    for turn, row in enumerate(_ROWS, start=1):
        dtype = next(narrow) if row.is_narrow else nominal.dtype
        case = replace(nominal, dtype=dtype, seed=at.rng.getrandbits(24))
        case = case.with_dims(_affordable(domain, row.dims(domain, turn), on_cpu))
        if not sizes.fits(at.any_scalars, case.dims):  # They break `where`.
            drawn = sizes.redraw(at.any_scalars, case.dims, domain.free_dims[-1:], (), at.rng)
            is_small = domain.elements(drawn) <= _most_elements(domain)
            case = case.with_dims(drawn if is_small and drawn != case.dims else nominal.dims)
        for name, spec in (domain.scalars | domain.offsets | domain.extras).items():
            if spec.labels:
                case = case.with_recipe(name, spec.labels[turn % len(spec.labels)])
            else:
                case = case.with_recipe(name, spec.generate(at.drawing(case)))
        case = within_where(domain, at.drawing(case)) or nominal
        case = _with_tensors(replace(case, config=turn - 1), domain, row)
        if domain.elements(case.dims) <= _most_elements(domain) and not misfit(case, domain):
            yield case
    yield from _far(nominal, domain)


def _far(nominal: Case, domain: Domain) -> Iterator[Case]:
    """The largest tensor that may have one gets an outermost stride past 2^31."""
    shapes = {name: domain.shape(name, nominal.dims) for name in domain.arrays}
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        layout = Layout(far=len(shapes[name]) - 1)
        is_possible = len(shapes[name]) > 1 and name in nominal.recipes()
        if is_possible and domain.array(name).allowed_layout(layout) == layout:
            yield nominal.with_layout(name, layout)
            return


def _with_tensors(case: Case, domain: Domain, row: _Row) -> Case:
    for position, name in enumerate(case.recipes()):
        spec = domain.array(name)
        # Pads differ, so that one tensor's stride does not fit another.
        layout = replace(row.layout, pad=tuple(pad + position for pad in row.layout.pad))
        case = case.with_layout(name, spec.allowed_layout(layout))
        if spec.numeric:
            marks = (mark for mark in row.values.marks if spec.admits(float(mark.value)))
            values = replace(row.values, marks=tuple(marks) if position % 2 == 0 else ())
            case = case.with_values(name, values)
    return case


def _most_elements(domain: Domain) -> int:
    return max(_ELEMENTS, 2 * domain.elements(domain.nominal))


def _affordable(domain: Domain, wanted: Dims, on_cpu: bool) -> Dims:
    """Halves the largest dim until the case is small enough."""
    dims, most = dict(wanted), _PRODUCT_ON_A_CPU if on_cpu else math.inf
    while domain.elements(dims) > _most_elements(domain) or math.prod(dims.values()) > most:
        halves = {name: domain.dims[name].nearest(size // 2 | 1) for name, size in dims.items()}
        if not (smaller := [name for name in dims if halves[name] < dims[name]]):
            break
        name = max(smaller, key=dims.__getitem__)
        dims[name] = halves[name]
    return dims
