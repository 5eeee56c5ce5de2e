"""Puts what a failure depends on into words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Cause


def depends_on(
    case: Case, domain: Domain, cause: Cause, configs: Mapping[str, str]
) -> tuple[str, ...]:
    found = []
    if cause.rule and cause.rule.conditions:
        found.append(str(cause.rule))
    elif cause.by_shape:
        found.append(", at which ".join(["the shape", *_forced(case, domain)]))
    for aspect, names in aspects(case, domain).items():
        for name in names[:1] if aspect == "grad" else names:
            found.append(_aspect(aspect, name, case, domain, configs))
    return tuple(found)


def _forced(case: Case, domain: Domain) -> Iterator[str]:
    """What a small shape does to indices and offsets, which may be the real cause."""
    for name, recipe in (dict.fromkeys(domain.arrays) | case.input_recipes()).items():
        if recipe is not None and (
            words := domain.inputs[name].forced_by_shape(name, recipe, case)
        ):
            yield words


def _aspect(aspect: str, name: str, case: Case, domain: Domain, configs: Mapping[str, str]) -> str:
    match aspect:
        case "config":
            chosen = "; ".join(f"{kernel}: {config}" for kernel, config in configs.items())
            return f"autotune config {name}" + (f" ({chosen})" if chosen else "")
        case "same":
            return f"one tensor passed as both {case.same[name]} and {name}"
        case "absent":
            return f"{name}=None"
        case "unused":
            return f"no gradient for output {name}"
        case "grad":
            return f"only {', '.join(case.grad)} requiring gradients"
        case "dtype":
            return f"dtype {name}"
    recipe = (case.recipes() | case.input_recipes())[name]
    return domain.inputs.get(name, domain.upstream).describe(name, recipe, aspect, case)
