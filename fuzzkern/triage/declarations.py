"""Finds the line of harness that would put a failure outside the contract.

Libraries often promise nothing for odd layouts, NaN, huge values or empty dims. A declaration is
offered only if the failing cases pass once they are made to keep to it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.model.case import Case, Values
from fuzzkern.model.layouts import rounded_up

_ALIGNMENT = 16
_RANGES = (1e4, 1e3, 100.0)
"""Bounds that a library might well assume, widest first."""
_SPREAD = 4
"""Normal values reach about this many times their scale."""


class _Narrowing(NamedTuple):
    line: str
    apply: Callable[[Case], Case]
    """Gives the nearest case that the declaration allows."""


def excluding_declaration(
    domain: Domain,
    failing: Sequence[Case],
    still_fails: Callable[[Case], bool | None],
    transformed: Collection[str] = (),
) -> str:
    """The weakest that works, or "". The first of `failing` is the smallest case.

    `still_fails` is None for a case that could not be judged. `transformed` are the inputs that
    have a transform, which the line has to keep.
    """
    for line, apply in _narrowings(domain, failing[0], transformed):
        narrowed = [apply(case) for case in failing]
        if any(before == after for before, after in zip(failing, narrowed, strict=True)):
            continue
        if still_fails(narrowed[0]) is False and not any(map(still_fails, narrowed[1:])):
            return line
    return ""


def _narrowings(domain: Domain, case: Case, transformed: Collection[str]) -> Iterator[_Narrowing]:
    def on_inputs(
        needed: Sequence[str], fields: Callable[[ArrayInput], dict]
    ) -> Iterator[_Narrowing]:
        """For the inputs that the smallest case needs, and then for all that are like them."""
        needed = [name for name in needed if name in case.recipes()]
        alike = [n for n in case.recipes() if domain.array(n).floating and n not in needed]
        for names in ([needed, needed + alike] if alike else [needed]) if needed else ():
            specs = {_key(n): replace(domain.array(n), **fields(domain.array(n))) for n in names}
            specs = {key: spec for key, spec in specs.items() if spec != domain.array(key)}
            line = ", ".join(_source(key, spec, key in transformed) for key, spec in specs.items())
            yield _Narrowing(line, partial(_within, specs))

    present = aspects(case, domain)
    if strided := [*present.get("strides", ()), *present.get("far", ())]:
        rank = max((len(domain.array(name).shape) for name in strided), default=0)
        for axes in range(1, rank):
            yield from on_inputs(strided, partial(_dense, axes))
        yield from on_inputs(strided, lambda _: {"contiguous": True, "dense": ()})
    yield from on_inputs(present.get("offset", ()), lambda _: {"align": _ALIGNMENT})
    # A harness that lists its special values has already said that they are valid.
    nonfinite = [name for name in present.get("nonfinite", ()) if not domain.array(name).special]
    yield from on_inputs(nonfinite, lambda _: {"finite": True})
    for bound in _RANGES:
        floats = (n for n in case.recipes() if domain.array(n).floating)
        huge = [n for n in floats if _largest(case.recipes()[n].values) > bound]
        yield from on_inputs(huge, partial(_bounded, bound))
    if empty := [name for name in domain.free_dims if case.dims[name] == 0]:
        yield _not_empty(domain, empty)


def _key(name: str) -> str:
    """All upstream gradients share one declaration."""
    return "upstream." if name.startswith("upstream.") else name


def _dense(axes: int, spec: ArrayInput) -> dict[str, Any]:
    if spec.contiguous or axes >= len(spec.shape):
        return {"contiguous": True, "dense": ()}
    return {"dense": spec.shape[-max(axes, len(spec.dense)) :]}


def _bounded(bound: float, spec: ArrayInput) -> dict[str, Any]:
    low, high = spec.range or (-bound, bound)
    return {"range": (max(low, -bound), min(high, bound))} if low < bound and high > -bound else {}


def _largest(values: Values) -> float:
    marks = (abs(float(mark.value)) for mark in values.marks)
    return max(abs(values.scale) + abs(values.shift), *filter(math.isfinite, marks), 0)


def _not_empty(domain: Domain, names: Sequence[str]) -> _Narrowing:
    dims = {name: domain.dims[name] for name in names}
    sizes = {name: [*dim.allowed[1:]] or (1, dim.high) for name, dim in dims.items()}
    line = ", ".join(f'"{name}": {allowed}' for name, allowed in sizes.items())
    return _Narrowing(
        line, lambda case: case.with_dims({n: case.dims[n] or sizes[n][0] for n in names})
    )


def _within(specs: dict[str, ArrayInput], case: Case) -> Case:
    for name, recipe in case.recipes().items():
        if spec := specs.get(_key(name)):
            layout = spec.allowed_layout(recipe.layout)
            offset = rounded_up(layout.offset, spec.row_multiple(case.dtype))
            case = case.with_layout(name, replace(layout, offset=offset))
            case = case.with_values(name, _values_within(recipe.values, spec))
    return case


def _values_within(values: Values, spec: ArrayInput) -> Values:
    bound = max(map(abs, spec.range)) if spec.range else math.inf

    def clamped(number: float, reach: float) -> float:
        return math.copysign(min(abs(number), reach), number)

    marks = [
        replace(mark, value=repr(clamped(value, bound))) if math.isfinite(value) else mark
        for mark in values.marks
        if math.isfinite(value := float(mark.value)) or spec.admits(value)
    ]
    scale, shift = clamped(values.scale, bound / _SPREAD), clamped(values.shift, bound)
    return replace(values, scale=scale, shift=shift, marks=tuple(marks))


def _source(key: str, spec: ArrayInput, has_transform: bool) -> str:
    """The input's entry in `inputs`. `...` stands for what only the harness can spell."""
    limits = spec.range and tuple(None if math.isinf(n) else n for n in spec.range)
    arguments = {
        "dtype": spec.dtype,
        "range": limits,
        "finite": spec.finite and not (limits or spec.special),
        "special": list(spec.special),
        "contiguous": spec.contiguous or " ".join(spec.dense),
        "align": spec.align > 1 and spec.align,
        "strides_of": spec.strides_of,
        "optional": spec.optional,
    }
    given = [
        f"{name}={json.dumps(value) if isinstance(value, str | list) else value}"
        for name, value in arguments.items()
        if value
    ]
    given += ["transform=..."] * has_transform + ["dead=..."] * spec.has_dead
    if key == "upstream.":
        return f"upstream=fk.gradient({', '.join(given)})"
    if spec.tag != "tensor":
        layout = [
            each for each in given if each.startswith(("contiguous", "align", "range", "finite"))
        ]
        return f'"{key}": fk.{spec.tag}(..., {", ".join(layout)})'
    return f'"{key}": fk.tensor({", ".join([json.dumps(" ".join(spec.shape)), *given])})'
