"""The facts that follow from a case's recipe. Those of its values are measured in a worker."""

from __future__ import annotations

import re
from typing import Any

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.cause import Cause
from fuzzkern.model.layout_facts import View, layout_facts
from fuzzkern.model.predicate import CONFIG, DTYPE, GIVEN, Facts


def recipe_facts(case: Case, domain: Domain) -> dict[str, Any]:
    """Dims, scalars, dtype, config, absent inputs, gradients and layouts."""
    facts: dict[str, Any] = {DTYPE: case.dtype, CONFIG: case.config}
    for name, recipe in case.input_recipes().items():
        if domain.inputs[name].optional:
            facts[name] = None if recipe is None else GIVEN
    facts |= case.scalars
    facts |= {f"{name} requires a gradient": name in case.grad for name in domain.grad}
    if domain.grad:
        facts["the call has a backward pass"] = bool(case.grad)
        facts["an output has no upstream gradient"] = bool(case.grad) and None in case.upstream
    for first, second in domain.shareable:
        facts[f"{first} and {second} are one tensor"] = case.same.get(second) == first
    return facts | layout_facts(_views(case, domain)) | dict(case.dims)


def without_float_values(facts: Facts, domain: Domain) -> dict[str, Any]:
    """Leaves out the facts of live floats. Where those are random, they only echo the shape."""
    names = [name for name in domain.arrays if domain.arrays[name].floating]
    subject = "|".join([*map(re.escape, names), r"upstream\.\d+"])
    pattern = re.compile(rf"(?!.*dead)({subject}) (holds|has a row|has unequal) |(max|min)\(")
    return {name: value for name, value in facts.items() if not pattern.match(name)}


def explains(cause: Cause, case: Case, domain: Domain) -> bool | None:
    """Whether the cause says that this case fails. None if it cannot tell from the recipe."""
    if cause.when is None or (holds := cause.when.holds(recipe_facts(case, domain))) is None:
        return None
    is_known = cause.when.sufficient if holds else cause.when.necessary
    return holds if is_known else None


def _views(case: Case, domain: Domain) -> dict[str, View]:
    views = {}
    for name, spec in domain.arrays.items():
        if recipe := case.tensors.get(case.same.get(name, name)):
            shape, dtype = spec.shape_at(case.dims), spec.dtype or case.dtype
            placement = spec.placement(recipe.layout, shape, case.dtype)
            views[name] = View(shape, *placement, _itemsize(dtype))
    return views


def _itemsize(dtype: str) -> int:
    """From the number in the dtype's name, as in float8_e4m3fn. A bool has none."""
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return max(int(digits or 8) // 8, 1)
