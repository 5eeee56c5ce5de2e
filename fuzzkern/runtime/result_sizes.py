"""Estimates how large a target's results are at any dims, from runs of it at small ones."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace

import torch

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.target import Target
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.case import Case
from fuzzkern.model.shapes import Dims
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.reference.expected import run_reference

_MOST_ELEMENTS = 2**20
_ALLOWANCE = 2e6
_KNOWN: weakref.WeakKeyDictionary[Target, list[OutputSize]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class OutputSize:
    """The elements of one output, as a product of powers of the dims."""

    factor: float
    powers: dict[str, int]
    dtype: torch.dtype | None
    """None for the working dtype."""

    def elements(self, dims: Dims) -> int:
        return int(self.factor * math.prod(dims[name] ** n for name, n in self.powers.items()))


def output_sizes(target: Target, device: str) -> list[OutputSize]:
    """Changes each dim in turn. It is empty if there is no reference, or that raises."""
    if target not in _KNOWN:
        _KNOWN[target] = _measured(target, device) if target.has_reference else []
    return _KNOWN[target]


def _measured(target: Target, device: str) -> list[OutputSize]:
    case = _small(target)
    usual, powers = _outputs(target, case, device), dict[str, dict[str, int]]()
    for name, size in case.dims.items():
        if not (size and (changed := _with_other_size(target.domain, case, name))):
            continue
        others = _outputs(target, changed, device)
        for place in usual.keys() & others.keys():
            growth = math.log(max(others[place][0], 1) / max(usual[place][0], 1))
            power = round(growth / math.log(changed.dims[name] / size))
            powers.setdefault(place, {})[name] = max(power, 0)
    working, found = getattr(torch, case.dtype), []
    for place, (elements, dtype) in usual.items():
        of_dims = powers.get(place, {})
        factor = elements / max(OutputSize(1, of_dims, None).elements(case.dims), 1)
        is_working = dtype == working and target.out_dtype is None
        found.append(OutputSize(factor, of_dims, None if is_working else dtype))
    return found


def _with_other_size(domain: Domain, case: Case, name: str) -> Case | None:
    """A declared size if one is small enough, since a reference may fault the device on others."""
    dim, size = domain.dims[name], case.dims[name]
    near = [2 * size, size // 2]
    sizes = [*map(dim.nearest, near), *dim.allowed, *near]
    options = (case.with_dims({name: other}) for other in sizes if other not in (0, size))
    small = (each for each in options if domain.elements(each.dims) <= 2 * _MOST_ELEMENTS)
    return next((each for each in small if domain.is_consistent(each.dims)), None)


def _small(target: Target) -> Case:
    """The nominal case, with its dims halved if it is too large to run several times."""
    domain, case = target.domain, replace(nominal_case(target.domain), grad=())
    while domain.elements(case.dims) > _MOST_ELEMENTS:
        names = sorted((n for n in case.dims if case.dims[n] > 1), key=lambda n: -case.dims[n])
        halved = (case.with_dims({name: case.dims[name] // 2}) for name in names)
        if not (smaller := next((c for c in halved if domain.is_consistent(c.dims)), None)):
            break
        case = smaller
    return case


def _outputs(target: Target, case: Case, device: str) -> dict[str, tuple[int, torch.dtype]]:
    domain = target.domain
    if not domain.is_consistent(case.dims) or domain.elements(case.dims) > 16 * _MOST_ELEMENTS:
        return {}
    try:
        expected = run_reference(target, build_call(target, case, device), _ALLOWANCE, fast=True)
    except (ReferenceRaised, Unrunnable):
        return {}
    return {
        place: (output.numel(), expected.dtypes[place])
        for place, output in expected.outputs.items()
        if output is not None and place not in expected.aliasing
    }
