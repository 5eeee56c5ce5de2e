"""A cause in plain words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.declarations import IndexInput
from fuzzkern.inputs.draw import boundaries
from fuzzkern.model.case import Case, Layout, Mark, Values
from fuzzkern.model.dtypes import FLOATS, is_float8, storable
from fuzzkern.model.finding import Cause
from fuzzkern.model.shapes import evaluate

_EMPTY = " has an empty segment"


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
    for name, spec in domain.arrays.items():
        if isinstance(spec, IndexInput) and case.tensors[name] is not None:
            if math.prod(domain.shape(name, case.dims)) > evaluate(spec.below, case.dims):
                yield f"{name} has repeats"
    for name, cuts in case.cuts.items():
        if cuts == () and (said := _offsets(name, case, domain)).endswith(_EMPTY):
            yield said


def _offsets(name: str, case: Case, domain: Domain) -> str:
    own = boundaries(case.cuts[name] or (), domain.offsets[name], case.dims)
    return f"{name}={own}" + _EMPTY * (len(set(own)) < len(own))


def _aspect(aspect: str, name: str, case: Case, domain: Domain, configs: Mapping[str, str]) -> str:
    match aspect:
        case "strides" | "offset" | "far":
            return f"{name} {' and '.join(_layout(case.recipes()[name].layout))}"
        case "subnormal" | "nonfinite" | "values":
            spec = domain.arrays.get(name, domain.upstream)
            bounds, dtype = getattr(spec, "range", None), spec.dtype or case.dtype
            reach = max(map(abs, bounds)) if bounds else math.inf
            return f"{name} {', '.join(_values(case.recipes()[name].values, reach, dtype))}"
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
        case "cuts":
            return _offsets(name, case, domain)
        case "scalar":
            return f"{name}={case.scalars[name]!r}"
    return f"dtype {name}"


def _layout(layout: Layout) -> Iterator[str]:
    for present, text in (
        (layout.order, "transposed"),
        (layout.pad, "sliced from a wider tensor"),
        (layout.step, "taken with a step"),
        (layout.broadcast, "broadcast (stride 0)"),
        (layout.far is not None, "strided past element 2^31"),
        (layout.offset, f"at storage offset {layout.offset}"),
    ):
        if present:
            yield text


def _values(values: Values, reach: float, dtype: str) -> Iterator[str]:
    """Values beyond `reach` are folded back into the range."""
    if values.pattern != "normal":
        yield f"in the {values.pattern!r} pattern"
    if values.tied:
        yield "repeating along an axis"
    if values.bits:
        yield "with many equal values"
    if values.scale != 1:
        yield f"of size {values.scale:.3g}" if abs(values.scale) <= reach else "all over its range"
    if values.shift:
        folded = abs(values.shift) > reach
        yield "shifted within its range" if folded else f"with a mean of {values.shift:.3g}"
    yield from (_mark(mark, dtype) for mark in values.marks)


def _mark(mark: Mark, dtype: str) -> str:
    value = storable(float(mark.value), dtype)
    if is_float8(dtype) and math.isfinite(value):  # Most marks are past what it holds.
        value = math.copysign(min(abs(value), FLOATS[dtype].largest), value)
    if not mark.box:
        return f"all {value:.6g}"
    run = any(span is None or span[1] != 1 for span in mark.box)
    return f"holding {'a run of ' if run else ''}{value:.6g}"
