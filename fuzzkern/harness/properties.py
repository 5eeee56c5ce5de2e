"""`ensures=`: properties that a kernel's results must have, and what each may name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fuzzkern.errors import HarnessError
from fuzzkern.harness import checks
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.function import Defaulted, needs_of
from fuzzkern.model.names import unknown

OUT, UPSTREAM = "out", "grad_out"
"""The parameters that get what the kernel returned, and the upstream gradient of that."""


@dataclass(frozen=True)
class Property:
    function: Callable[..., Any]
    name: str
    """Tells it from the target's other properties, in messages and in stored findings."""
    parameters: tuple[str, ...]
    gradients: Mapping[str, str]
    """Each parameter such as `grad_x`, to its input."""
    updated: Mapping[str, str]
    """Each parameter such as `new_x`, to its `inplace` input."""
    upstream: bool
    """Whether it names the upstream gradient, and not an input that is called the same."""

    @property
    def backward(self) -> bool:
        """Whether it can be checked only after a backward pass."""
        return self.upstream or bool(self.gradients)


def properties_of(ensures: Any, domain: Domain, inplace: Collection[str]) -> tuple[Property, ...]:
    """Checks the argument of `fk.target`: None, a function, or several."""
    functions = () if ensures is None else checks.listed(ensures)
    inputs = domain.inputs
    gradients = {f"grad_{name}": name for name in domain.grad if f"grad_{name}" not in inputs}
    updated = {f"new_{n}": n for n in inputs if n in inplace and f"new_{n}" not in inputs}
    has_upstream = bool(domain.grad) and UPSTREAM not in (*inputs, *gradients)
    outcomes = {OUT, *gradients, *updated, *([UPSTREAM] if has_upstream else [])}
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
        found.append(
            Property(
                function,
                label,
                parameters,
                gradients={name: of for name, of in gradients.items() if name in parameters},
                updated={name: of for name, of in updated.items() if name in parameters},
                upstream=has_upstream and UPSTREAM in parameters,
            )
        )
    return tuple(found)
