"""Works out a call's dims from the shapes of its tensors, for a call that no case describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import Operand
from fuzzkern.inputs.coded import CodedInput
from fuzzkern.inputs.lists import ListInput
from fuzzkern.model.shapes import Dims, evaluate, names_in

_MOST_TRIALS = 2**18
"""For one size: under a second."""


def wanted_dims(domain: Domain) -> dict[str, list[str]]:
    """The inputs that have dead elements or are quantised, each with the dims that it uses."""
    wanted = {}
    for name, spec in domain.arrays.items():
        if spec.has_dead or isinstance(spec, CodedInput):
            sizes = spec.sizes() if isinstance(spec, CodedInput) else ()
            used = (*spec.needs, *(dim for size in sizes for dim in names_in(size)))
            wanted[name] = [dim for dim in used if dim in domain.dims]
    return wanted


def shown_dims(domain: Domain, arguments: Mapping[str, Any], given: Dims) -> dict[str, int]:
    """The `given` dims, and each other one for which the shapes leave just one size."""
    equations = list(_equations(domain, arguments))
    options: dict[str, Sequence[int]] = {
        name: dim.allowed or range(dim.low, dim.high + 1) for name, dim in domain.dims.items()
    }
    options |= {size: [value] for size, value in equations if size in options}
    options |= {name: [value] for name, value in given.items()}
    before = None
    while before != (before := sum(map(len, options.values()))):
        for size, value in equations:
            names = names_in(size)
            if 1 < math.prod(len(options[name]) for name in names) <= _MOST_TRIALS:
                trials = itertools.product(*(options[name] for name in names))
                fits = [
                    t for t in trials if evaluate(size, dict(zip(names, t, strict=True))) == value
                ]
                options |= {name: sorted({t[at] for t in fits}) for at, name in enumerate(names)}
    return {name: sizes[0] for name, sizes in options.items() if len(sizes) == 1}


def _equations(domain: Domain, arguments: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Sizes in the declaration, each with the value that it has in the call."""
    for name, argument in arguments.items():
        spec = domain.inputs[name]
        if isinstance(spec, ListInput) and isinstance(spec.length, str):
            yield from [(spec.length, len(argument))] if isinstance(argument, list) else []
        if name in domain.arrays and isinstance(argument, Operand):
            if len(shape := domain.arrays[name].shape) == argument.values.dim():
                yield from zip(shape, argument.values.shape, strict=True)
        if isinstance(spec, CodedInput):
            yield from ((remainder, 0) for remainder in spec.remainders())
