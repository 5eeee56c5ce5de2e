"""A harness's `where`: a predicate over the dims and scalar inputs that it names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Scalar
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dim, Dims


def constrained(domain: Domain, predicate: Callable[..., bool] | None) -> Domain:
    """The domain under the predicate. A dim wins over an input of the same name."""
    if predicate is None:
        return domain
    names = _names(predicate, domain)
    decoders = {name: domain.scalars[name].value for name in names if name not in domain.dims}

    def holds(known: Mapping[str, Any]) -> bool:
        given = {name: known[name] for name in names}
        for name, decode in decoders.items():
            given[name] = decode(given[name])
        try:
            return bool(predicate(**given))
        except ZeroDivisionError:
            return False
        except Exception as error:
            raise HarnessError(f"where raised {error!r} for {given}") from error

    return replace(domain, where=holds, where_names=names)


def _names(predicate: Callable[..., bool], domain: Domain) -> tuple[str, ...]:
    if not callable(predicate):
        raise HarnessError(f"where must be a function of dims and scalars, not {predicate!r}")
    used: list[str] = []
    for parameter in inspect.signature(predicate).parameters.values():
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            used += domain.dims
        elif name in domain.dims or name in domain.scalars:
            used.append(name)
        elif parameter.default is not parameter.empty:
            continue
        elif name in domain.inputs:
            raise HarnessError(
                f"where names the input {name!r}, but can only name dims and inputs made by"
                " fk.choice or fk.number"
            )
        else:
            raise HarnessError(
                f"where uses {unknown('dim', name, [*domain.dims, *domain.scalars])}"
            )
    return tuple(dict.fromkeys(used))


class ScalarsAsDims:
    """Lets a search over dims choose the scalars of `where` too.

    `domain` has one more dim for each. Its size is a position among that scalar's candidates, so
    0 is the nominal value.
    """

    def __init__(self, original: Domain) -> None:
        self.candidates = {n: original.scalars[n].candidates() for n in original.where_scalars}
        self.domain = original
        if self.candidates and (where := original.where):
            extra = {name: Dim(0, len(options) - 1) for name, options in self.candidates.items()}
            self.domain = replace(
                original,
                dims={**original.dims, **extra},
                nominal={**original.nominal, **dict.fromkeys(extra, 0)},
                where=lambda point: where({**point, **self.scalars(point)}),
            )

    def dims(self, point: Dims) -> dict[str, int]:
        return {name: size for name, size in point.items() if name not in self.candidates}

    def scalars(self, point: Dims) -> dict[str, Scalar]:
        return {name: options[point[name]] for name, options in self.candidates.items()}
