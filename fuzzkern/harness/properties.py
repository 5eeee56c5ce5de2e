"""`ensures=`: properties that a kernel's results must have, and what each may name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness import checks
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.function import Defaulted, needs_of
from fuzzkern.model import places
from fuzzkern.model.names import unknown

OUT, UPSTREAM = "out", "grad_out"
"""The parameters that get what the kernel returned, and the upstream gradient of that."""


@dataclass(frozen=True)
class Property:
    function: Callable[..., Any]
    name: str
    """Tells it from the target's other properties, in messages and in stored findings."""
    parameters: tuple[str, ...]
    results: Mapping[str, str]
    """Those parameters that get a gradient or an updated input, each with its place."""

    @property
    def backward(self) -> bool:
        """Whether it can be checked only after a backward pass."""
        return UPSTREAM in self.parameters or any(map(places.is_gradient, self.results.values()))


def properties_of(ensures: Any, domain: Domain, inplace: Collection[str]) -> tuple[Property, ...]:
    """Checks the argument of `fk.target`: None, a function, or several."""
    functions = () if ensures is None else checks.listed(ensures)
    results = {f"grad_{name}": places.gradient(name) for name in domain.grad}
    results |= {f"new_{name}": places.updated(name) for name in domain.inputs if name in inplace}
    results = {name: place for name, place in results.items() if name not in domain.inputs}
    outcomes = {OUT, *results, *([UPSTREAM] if domain.grad else [])}
    known = [*outcomes, *domain.inputs, *domain.dims]
    found: list[Property] = []
    for position, function in enumerate(functions):
        named = needs_of(function, "ensures")
        for name in named:
            if name not in known and not isinstance(name, Defaulted):
                raise HarnessError(f"ensures uses an {unknown('name', name, sorted(known))}")
        if outcomes.isdisjoint(named):
            raise HarnessError(f"ensures must name a result: {', '.join(sorted(outcomes))}")
        label = getattr(function, "__name__", "")
        if not label.isidentifier() or label in (earlier.name for earlier in found):
            label = f"ensures[{position}]" if len(functions) > 1 else "ensures"
        parameters = tuple(str(name) for name in named if name in known)
        used = {name: results[name] for name in parameters if name in results}
        found.append(Property(function, label, parameters, used))
    return tuple(found)
