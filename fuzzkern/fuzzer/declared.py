"""Tracks which of a harness's dtypes, listed dims, choices and gradients have been judged."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.where import ScalarsAsDims
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.model.case import Case, Scalar
from fuzzkern.model.shapes import Dims

TRITON_KERNELS = "its Triton kernels"
"""Not declared, but named by the code of a target. Any launch exercises them."""
_MOST_COMBINATIONS = 4096
_DRAWS = 2000
"""To find dims that satisfy `where` beside a listed value."""
_MOST_AT_ONCE = 32
_FAILURES_BEFORE_PLAIN, _FAILURES_TO_GIVE_UP = 3, 5


def declared(domain: Domain) -> list[str]:
    """The name of each thing that a run has to exercise."""
    return [
        *(f"dtype {dtype}" for dtype in domain.dtypes),
        *(f"the gradient of {name}" for name in domain.grad),
        *(f"{name}={size}" for name, dim in domain.dims.items() for size in dim.allowed),
        *(f"{name}={label!r}" for name, label in _choices(domain)),
    ]


def used_by(case: Case, domain: Domain, gradients: Iterable[str]) -> set[str]:
    """The declared things in a case, given the inputs whose gradients count."""
    return {
        f"dtype {case.dtype}",
        *(f"the gradient of {name}" for name in gradients),
        *(f"{name}={size}" for name, size in case.dims.items() if domain.dims[name].allowed),
        *(
            f"{n}={recipe!r}"
            for n, recipe in case.input_recipes().items()
            if domain.inputs[n].labels
        ),
    }


def out_of_reach(domain: Domain) -> dict[str, str]:
    """Listed dims, alone or together, that no case can have, each with the reason."""
    listed = {name: dim.allowed for name, dim in domain.dims.items() if dim.allowed}
    found, search = {}, ScalarsAsDims(domain).domain
    for name, allowed in listed.items():
        for size in allowed:
            if _small_dims(search, {name: size}) is None:
                found[f"{name}={size}"] = "no dims that satisfy `where` were found with it"
            elif reason := _too_large(domain, {name: size}):
                found[f"{name}={size}"] = reason
    combinations: Iterable[tuple[int, ...]] = itertools.product(*listed.values())
    if math.prod(map(len, listed.values())) > _MOST_COMBINATIONS:
        combinations = itertools.islice(
            itertools.product(*((allowed[-1], allowed[0]) for allowed in listed.values())),
            _MOST_COMBINATIONS,
        )
    for combination in combinations:
        dims = dict(zip(listed, combination, strict=True))
        names = [f"{name}={size}" for name, size in dims.items()]
        if len(found) < _MOST_AT_ONCE and found.keys().isdisjoint(names):
            if (reason := _too_large(domain, dims)) and _small_dims(search, dims, draws=50):
                found[" ".join(names)] = reason
    return found


def ends_out_of_reach(domain: Domain) -> dict[str, str]:
    """The upper ends of ranges that are too large even beside the smallest other dims."""
    ends = {name: dim.high for name, dim in domain.dims.items() if not dim.allowed}
    reasons = {f"{name}={high}": _too_large(domain, {name: high}) for name, high in ends.items()}
    return {end: reason for end, reason in reasons.items() if reason}


class Checklist:
    """Tracks the declared things that no judged case has used, and offers plain cases for them."""

    def __init__(self, domain: Domain, done: Iterable[str]) -> None:
        self._domain = domain
        self.left = set(declared(domain)) - set(done)
        self._choices = {f"{name}={label!r}" for name, label in _choices(domain)}
        self._failures: Counter[str] = Counter()
        self._plain: dict[str, Case | None] = {}
        self._plain_failed: set[str] = set()

    def tick(self, case: Case, gradients: Iterable[str]) -> set[str]:
        """Takes a judged case, and returns what it was the first to exercise."""
        done = self.left & used_by(case, self._domain, gradients)
        self.left -= done
        return done

    def miss(self, case: Case) -> set[str]:
        """Takes a case that ran, after `tick`, and returns what it should have exercised."""
        missed = self.left & used_by(case, self._domain, case.grad)
        self._failures.update(missed)
        self._plain_failed |= {name for name in missed if self._plain.get(name) == case}
        return missed

    def is_prevented(self, name: str) -> bool:
        """Whether its plainest case and several others all failed to exercise it."""
        tried = name in self._plain_failed and self._failures[name] >= _FAILURES_TO_GIVE_UP
        return tried and name not in self._choices

    def plain_cases(self, everything: bool) -> Iterator[Case]:
        """One for each thing that keeps being missed, or for `everything` that is left."""
        failing = (n for n in self.left if self._failures[n] >= _FAILURES_BEFORE_PLAIN)
        due = self.left if everything else {name for name in failing if name not in self._plain}
        for name in sorted(due, key=lambda name: (name in self._plain, name))[:_MOST_AT_ONCE]:
            if name not in self._plain:
                self._plain[name] = self._plain_case(name)
            if case := self._plain[name]:
                yield case

    def _plain_case(self, wanted: str) -> Case | None:
        domain, nominal = self._domain, nominal_case(self._domain)
        for name, dim in domain.dims.items():
            for size in (size for size in dim.allowed if f"{name}={size}" == wanted):
                return _small_case(domain, {name: size})
        variants = [replace(nominal, dtype=dtype) for dtype in domain.dtypes]
        variants += (nominal.with_recipe(name, label) for name, label in _choices(domain))
        case = next(case for case in variants if wanted in used_by(case, domain, case.grad))
        if domain.admits(case.dims, case.scalars):
            return case
        name = wanted.partition("=")[0]  # A choice that `where` allows only beside other dims.
        labels = [repr(label) for label in domain.scalars[name].candidates()]
        return _small_case(domain, {name: labels.index(repr(case.scalars[name]))})


def _small_case(domain: Domain, fixed: Dims) -> Case | None:
    """The nominal case at small dims. `fixed` holds sizes as `ScalarsAsDims` has them."""
    search, nominal = ScalarsAsDims(domain), nominal_case(domain)
    usual = dict.fromkeys(search.candidates, 0) | dict(fixed)
    point = _small_dims(search.domain, usual)
    if point is None and usual != fixed:
        point = _small_dims(search.domain, fixed)
    if point is None or not sizes.fits(search.domain, point):
        return None
    scalars = {**nominal.scalars, **search.scalars(point)}
    return replace(nominal, dims=search.dims(point), scalars=scalars)


def _choices(domain: Domain) -> Iterator[tuple[str, Scalar]]:
    return ((name, label) for name, spec in domain.inputs.items() for label in spec.labels)


def _least_dims(domain: Domain, size: int) -> dict[str, int]:
    return {name: dim.nearest(size) for name, dim in domain.dims.items()}


def _too_large(domain: Domain, fixed: Dims) -> str:
    elements = domain.elements(_least_dims(domain, 1) | dict(fixed))
    if elements <= sizes.MAX_ELEMENTS:
        return ""
    return f"it needs {elements:,} input elements, and the limit is {sizes.MAX_ELEMENTS:,}"


def _small_dims(domain: Domain, fixed: Dims, draws: int = _DRAWS) -> Dims | None:
    """Dims with these fixed sizes that the harness accepts, small ones if possible."""
    rng, given = random.Random(0), [size for size in fixed.values() if size]
    usual = (_least_dims(domain, 2), _least_dims(domain, 1), dict(domain.nominal))
    drawn = (
        {name: draw_size(dim, given, given, rng) for name, dim in domain.dims.items()}
        for _ in range(draws)
    )
    options = (dims | dict(fixed) for dims in itertools.chain(usual, drawn))
    admitted = filter(domain.admits, options)
    first = list(itertools.islice(admitted, 3))
    return next((dims for dims in first if sizes.fits(domain, dims)), first[0] if first else None)
