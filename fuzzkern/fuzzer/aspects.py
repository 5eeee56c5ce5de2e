"""The ways, shape aside, in which a case differs from the nominal one."""

from __future__ import annotations

import math

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case, Layout, Values
from fuzzkern.model.dtypes import FLOATS, storable
from fuzzkern.model.layouts import FAR, strides

_PRECEDENCE = (
    *("strides", "offset", "far", "config", "same", "absent", "unused", "grad", "cuts"),
    *("subnormal", "dtype", "nonfinite", "values", "scalar"),
)
"""When a failure needs several aspects, it is named after the first. The later ones often serve
only to make an error large enough to see."""
LAYOUT_ASPECTS = frozenset(_PRECEDENCE[:3])


def aspects(case: Case, domain: Domain) -> dict[str, list[str]]:
    """Each aspect, in order of precedence, with the inputs that have it."""
    nominal = nominal_case(domain)
    found: dict[str, list[str]] = {aspect: [] for aspect in _PRECEDENCE}
    for name, recipe in case.recipes().items():
        spec = domain.arrays.get(name)
        if aspect := _layout_aspect(recipe.layout, domain.shape(name, case.dims) if spec else None):
            found[aspect].append(name)
        if aspect := _values_aspect(recipe.values, (spec and spec.dtype) or case.dtype):
            found[aspect].append(name)
    found["config"] = [str(case.config)] if case.config else []
    found["same"] = list(case.same)
    given = {**case.tensors, **case.cuts}
    found["absent"] = [name for name, recipe in given.items() if recipe is None]
    if case.grad:
        found["unused"] = [str(at) for at, recipe in enumerate(case.upstream) if recipe is None]
        found["grad"] = list(case.grad) if case.grad != domain.grad else []
    found["cuts"] = [name for name, cuts in case.cuts.items() if cuts]
    found["dtype"] = [case.dtype] if case.dtype != nominal.dtype else []
    found["scalar"] = [n for n, value in case.scalars.items() if value != nominal.scalars[n]]
    return {aspect: names for aspect, names in found.items() if names}


def magnitudes(values: Values) -> list[float]:
    """The sizes, zero aside, of the finite values that a recipe produces."""
    sizes = (
        max(abs(values.scale), abs(values.shift)),
        *(abs(float(m.value)) for m in values.marks),
    )
    return [size for size in sizes if 0 < size < math.inf]


def _layout_aspect(layout: Layout, shape: tuple[int, ...] | None) -> str | None:
    """An upstream gradient's shape is not known here."""
    if layout == Layout():
        return None
    if shape is None:
        strided = layout.order or layout.pad or layout.step or layout.broadcast
        return "far" if layout.far is not None else "strides" if strided else "offset"
    own = strides(layout, shape)
    if any(stride * (size - 1) >= FAR for stride, size in zip(own, shape, strict=True)):
        return "far"
    if own != strides(Layout(), shape):
        return "strides"
    return "offset" if layout.offset else None


def _values_aspect(values: Values, dtype: str) -> str | None:
    if dtype in FLOATS and any(size < FLOATS[dtype].smallest_normal for size in magnitudes(values)):
        return "subnormal"
    if any(not math.isfinite(storable(float(mark.value), dtype)) for mark in values.marks):
        return "nonfinite"
    return "values" if values != Values() else None
