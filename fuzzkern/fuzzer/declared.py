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
    """Listed dims that no case can have, each with the reason."""
    listed = ({name: size} for name, dim in domain.dims.items() for size in dim.allowed)
    reason = "no dims that satisfy `where` were found with it"
    return {name_of(dims): reason for dims in listed if not is_possible(domain, dims)}


def beyond_the_search(domain: Domain) -> list[Dims]:
    """Listed dims, alone or together, that only a large case can have."""
    alone = [{name: size} for name, dim in domain.dims.items() for size in dim.allowed]
    found: list[Dims] = [d for d in alone if _is_too_large(domain, d) and is_possible(domain, d)]
    for dims in combinations(domain):
        is_new = not any(each.items() <= dims.items() for each in found)
        if len(found) < _MOST_AT_ONCE and is_new and _is_too_large(domain, dims):
            found += [dims] * is_possible(domain, dims, draws=50)
    return found


def ends_beyond_the_search(domain: Domain) -> list[Dims]:
    """The upper ends of ranges that only a large case can have."""
    ends = ({name: dim.high} for name, dim in domain.dims.items() if not dim.allowed)
    return [end for end in ends if _is_too_large(domain, end)]


def combinations(domain: Domain) -> Iterator[dict[str, int]]:
    """A size for each listed dim: every combination, or if they are many, those of their ends."""
    listed = {name: dim.allowed for name, dim in domain.dims.items() if dim.allowed}
    if math.prod(map(len, listed.values())) > _MOST_COMBINATIONS:
        listed = {name: (allowed[-1], allowed[0]) for name, allowed in listed.items()}
    every = itertools.islice(itertools.product(*listed.values()), _MOST_COMBINATIONS)
    return (dict(zip(listed, sizes, strict=True)) for sizes in every if sizes)


def name_of(dims: Dims) -> str:
    return " ".join(f"{name}={size}" for name, size in dims.items())


def is_possible(domain: Domain, fixed: Dims, draws: int = _DRAWS) -> bool:
    """Whether the harness accepts some dims and scalars beside these sizes."""
    return _small_dims(ScalarsAsDims(domain).domain, fixed, draws) is not None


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
                plain = self._plain_case(name)
                fits = plain and sizes.fits(self._domain, plain.dims, plain.scalars)
                self._plain[name] = plain if fits else None
            if case := self._plain[name]:
                yield case

    def _plain_case(self, wanted: str) -> Case | None:
        domain, nominal = self._domain, nominal_case(self._domain)
        for name, dim in domain.dims.items():
            for size in (size for size in dim.allowed if f"{name}={size}" == wanted):
                return small_case(domain, {name: size})
        variants = [replace(nominal, dtype=dtype) for dtype in domain.dtypes]
        variants += (nominal.with_recipe(name, label) for name, label in _choices(domain))
        case = next(case for case in variants if wanted in used_by(case, domain, case.grad))
        if domain.admits(case.dims, case.scalars):
            return case
        name = wanted.partition("=")[0]  # A choice that `where` allows only beside other dims.
        labels = [repr(label) for label in domain.scalars[name].candidates()]
        return small_case(domain, {name: labels.index(repr(case.scalars[name]))})


def small_case(domain: Domain, fixed: Dims) -> Case | None:
    """The nominal case at small dims. `fixed` holds sizes as `ScalarsAsDims` has them."""
    search, nominal = ScalarsAsDims(domain), nominal_case(domain)
    usual = dict.fromkeys(search.candidates, 0) | dict(fixed)
    point = _small_dims(search.domain, usual)
    if point is None and usual != fixed:
        point = _small_dims(search.domain, fixed)
    if point is None:
        return None
    scalars = {**nominal.scalars, **search.scalars(point)}
    return replace(nominal, dims=search.dims(point), scalars=scalars)


def _choices(domain: Domain) -> Iterator[tuple[str, Scalar]]:
    return ((name, label) for name, spec in domain.inputs.items() for label in spec.labels)


def least_dims(domain: Domain, size: int) -> dict[str, int]:
    return {name: dim.nearest(size) for name, dim in domain.dims.items()}


def _is_too_large(domain: Domain, fixed: Dims) -> bool:
    return domain.elements(least_dims(domain, 1) | dict(fixed)) > sizes.MAX_ELEMENTS


def _small_dims(domain: Domain, fixed: Dims, draws: int = _DRAWS) -> Dims | None:
    """Dims with these fixed sizes that the harness accepts, small ones if possible."""
    rng, given = random.Random(0), [size for size in fixed.values() if size]
    usual = (least_dims(domain, 2), least_dims(domain, 1), dict(domain.nominal))
    drawn = (
        {name: draw_size(dim, given, given, rng) for name, dim in domain.dims.items()}
        for _ in range(draws)
    )
    options = (dims | dict(fixed) for dims in itertools.chain(usual, drawn))
    admitted = filter(domain.admits, options)
    first = list(itertools.islice(admitted, 3))
    return next((dims for dims in first if sizes.fits(domain, dims)), first[0] if first else None)
