"""Chooses the dims and scalars of a target's ordinary case."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.rare_dims import rarely_admitted
from fuzzkern.harness.where import ScalarsAsDims
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dim, Dims

_ORDINARY = 64
"""A multiple of most tile sizes, and the kind of size that a kernel's author has tried."""
_MAX_ELEMENTS = 2**14
"""Small enough to interpret in well under a second."""
_ATTEMPTS = 200_000
_FIRST_ATTEMPTS = 2_000
"""If none of this many candidates is admitted, the search in rare_dims.py takes over."""
_ENOUGH, _ENOUGH_RARE = 200, 20


def with_nominal(domain: Domain, stated: Mapping[str, Any]) -> Domain:
    """The domain with its ordinary dims and scalars, which keep those that the harness states.

    Raises HarnessError, naming the culprit, if it finds none that the domain admits.
    """
    domain = _with_ordinary(domain, _stated_scalars(domain, stated))
    wanted, search = _wanted(domain, stated), ScalarsAsDims(domain)
    wanted |= dict.fromkeys(search.candidates, 0)
    open_dims = [name for name in search.domain.free_dims if name not in stated]
    if (found := _nearest_admitted(search.domain, wanted, open_dims)) is None:
        together = f" together with nominal={dict(stated)}" if stated else ""
        raise HarnessError(
            f"no dims in the declared ranges satisfy {'`where`' if domain.where else 'the shapes'}"
            f"{together}{_culprit(search.domain, wanted, open_dims)}"
        )
    return replace(_with_ordinary(domain, search.scalars(found)), nominal=search.dims(found))


def _stated_scalars(domain: Domain, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Checks all that `nominal` states, and returns the recipes of its scalars."""
    recipes = {}
    for key, value in stated.items():
        if key in domain.dims:
            if type(value) is not int or value not in domain.dims[key]:
                raise HarnessError(f"nominal {key}={value!r} is outside that dim's range")
        elif key in domain.scalars:
            recipes[key] = domain.scalars[key].recipe_for(value)
            if not domain.scalars[key].allows(recipes[key]):
                raise HarnessError(f"nominal {key}={value!r} is not a value of that input")
        else:
            known = [*domain.dims, *domain.scalars]
            raise HarnessError(f"nominal names an {unknown('dim', key, known)}")
    return recipes


def _with_ordinary(domain: Domain, recipes: Mapping[str, Any]) -> Domain:
    changed = {name: domain.scalars[name].with_nominal(recipe) for name, recipe in recipes.items()}
    return replace(domain, inputs={**domain.inputs, **changed})


def _wanted(domain: Domain, stated: Mapping[str, Any]) -> dict[str, int]:
    """Dims near the ordinary size, whether or not the domain admits them."""
    wanted = {name: stated.get(name, dim.nearest(_ORDINARY)) for name, dim in domain.dims.items()}
    for name in [name for name in domain.free_dims if name not in stated] * 6:
        if domain.elements(wanted) > _MAX_ELEMENTS:
            wanted[name] = domain.dims[name].nearest(max(wanted[name] // 2, 2))
    return wanted


def _culprit(domain: Domain, wanted: Dims, open_dims: list[str]) -> str:
    """Names an input that refuses all of a sample of the dims that `where` allows."""

    def allowed(dims: Dims) -> bool:
        with contextlib.suppress(HarnessError):  # It need not be defined where a shape is not.
            return domain.where is None or domain.where(dims)
        return False

    sample = itertools.islice(_candidates(domain, wanted, open_dims), _FIRST_ATTEMPTS)
    tried = list(filter(allowed, (wanted, *sample)))
    for name, spec in domain.inputs.items():
        if tried and not any(map(spec.admits_dims, tried)):
            return f": input {name!r} needs {spec.requirement()}"
    return ""


def _nearest_admitted(
    domain: Domain, wanted: dict[str, int], open_dims: list[str]
) -> dict[str, int] | None:
    def distance(dims: Dims) -> float:
        return sum(abs(math.log((dims[n] + 0.1) / (wanted[n] + 0.1))) for n in open_dims)

    if domain.admits(wanted):
        return wanted
    candidates = _candidates(domain, wanted, open_dims)
    admitted: Iterator[dict[str, int]]
    admitted = filter(domain.admits, itertools.islice(candidates, _FIRST_ATTEMPTS))
    if first := list(itertools.islice(admitted, _ENOUGH)):
        admitted = itertools.chain(first, filter(domain.admits, candidates))
    elif open_dims:
        admitted = itertools.islice(rarely_admitted(domain, wanted, open_dims), _ENOUGH_RARE)
    return min(itertools.islice(admitted, _ENOUGH), key=distance, default=None)


def _candidates(domain: Domain, wanted: Dims, open_dims: list[str]) -> Iterator[dict[str, int]]:
    rng = random.Random(0)
    for _ in range(_ATTEMPTS if open_dims else 0):
        dims = dict(wanted)
        for name in rng.sample(open_dims, rng.randint(1, len(open_dims))):
            dims[name] = _draw(domain.dims[name], list(dims.values()), rng)
        yield dims


def _draw(dim: Dim, others: list[int], rng: random.Random) -> int:
    power = 2 ** rng.randint(0, dim.high.bit_length())
    related = rng.choice(others) * rng.choice((1, 1, 2, 3, 4, rng.choice(others)))
    return dim.nearest(rng.choice((power, related, rng.randint(0, power))))
