"""Aspects: the ways, shape aside, in which a case differs from the nominal one."""

from fuzzkern.fuzzer.nominal import nominal_dtype
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import garbage
from fuzzkern.inputs.array import recipe_aspects
from fuzzkern.model.case import Case

_PRECEDENCE = (
    *("strides", "offset", "far", garbage.ASPECT, "config", "same", "absent", "unused", "grad"),
    *("cuts", "subnormal", "dtype", "nonfinite", "values", "scalar"),
)
"""When a failure needs several aspects, it is named after the first. The later ones often serve
only to make an error large enough to see. The aspects of other input types come last."""


def aspects(case: Case, domain: Domain) -> dict[str, list[str]]:
    """Each aspect, in order of precedence, with the inputs that have it."""
    found: dict[str, list[str]] = {aspect: [] for aspect in _PRECEDENCE}
    for name, recipe in case.input_recipes().items():
        if recipe is None and domain.inputs[name].optional:
            found["absent"].append(name)
        elif name not in case.same:
            for aspect in domain.inputs[name].aspects(recipe, case):
                found.setdefault(aspect, []).append(name)
    for position, gradient in enumerate(case.upstream if case.grad else ()):
        if gradient is None:
            found["unused"].append(str(position))
        else:
            for aspect in recipe_aspects(gradient, None, case.dtype):
                found[aspect].append(f"upstream.{position}")
    found[garbage.ASPECT] = garbage.holders(case)
    found["config"] = [str(case.config)] if case.config else []
    found["same"] = list(case.same)
    found["grad"] = list(case.grad) if case.grad != domain.grad else []
    found["dtype"] = [case.dtype] if case.dtype != nominal_dtype(domain) else []
    return {aspect: names for aspect, names in found.items() if names}
