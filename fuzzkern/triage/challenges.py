"""Changes that often overturn a failure's rule, and that random draws seldom make.

A launcher's `.contiguous()` spares a strided input from being overwritten. What fails on one
tensor's strides or values may fail on another's, and what fails on -Inf may fail on Inf. A rule
is tried against each such change before it is shown.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import input_name
from fuzzkern.model.case import Case, Layout, Mark, Values

_SPECIALS = ("nan", "inf", "-inf")
_FACTORS = (-1.0, 2.0**-3, 2.0**-8, 2.0**5)
"""Values are multiplied by these, to show a sign or a size that the failure does not need."""
_MOST_OTHERS = 4
"""Tensors that get a challenge of their own."""


class Challenge(NamedTuple):
    change: Callable[[Case], Case]
    from_inside: bool = True
    """Whether it is made to a case on which the rule holds."""


def challenges(domain: Domain, smallest: Case, odd_values: Collection[str]) -> Iterator[Challenge]:
    """`odd_values` names the float tensors whose values the failure needs."""
    yield Challenge(partial(_strided, domain))
    layouts = {name: recipe.layout for name, recipe in smallest.recipes().items()}
    if odd := next((layout for layout in layouts.values() if layout != Layout()), None):
        others = [name for name, layout in layouts.items() if layout == Layout()][:_MOST_OTHERS]
        yield from (Challenge(partial(_only_with_layout, domain, name, odd)) for name in others)
    if smallest.grad and len(domain.grad) > 1:
        yield from (Challenge(partial(replace, grad=(n,))) for n in domain.grad[:_MOST_OTHERS])
    if not odd_values:
        return
    yield from (Challenge(partial(rescaled, odd_values, factor)) for factor in _FACTORS)
    first = min(odd_values)
    floats = [n for n in layouts if n not in odd_values and domain.array(n).floating]
    yield from (Challenge(partial(_swapped, first, name)) for name in floats[:_MOST_OTHERS])
    marks = {name: smallest.recipes()[name].values.marks for name in sorted(odd_values)}
    holders = tuple(name for name in marks if not all(mark.is_finite for mark in marks[name]))
    if holders:
        for names in dict.fromkeys((holders, *((name,) for name in holders[:_MOST_OTHERS]))):
            yield from (Challenge(partial(_with_specials_as, names, v)) for v in _SPECIALS)
    else:
        yield Challenge(partial(_holding, odd_values, "inf"), from_inside=False)


def rescaled(names: Collection[str], factor: float, case: Case) -> Case:
    """The case with every value of these tensors multiplied by `factor`, within float64."""

    def change(old: Values) -> Values:
        marks = tuple(replace(mark, value=repr(float(mark.value) * factor)) for mark in old.marks)
        new = replace(old, scale=old.scale * factor, shift=old.shift * factor, marks=marks)
        return new if math.isfinite(new.scale) and math.isfinite(new.shift) else old

    return _changed(case, names, change)


def _strided(domain: Domain, case: Case) -> Case:
    """Gives every tensor gaps, or failing that the oddest layout that its declaration allows."""
    for name in case.recipes():
        allowed = [each for each in domain.array(name).simple_layouts() if not each.broadcast]
        case = case.with_layout(name, allowed[-1] if allowed else Layout())
    return case


def _only_with_layout(domain: Domain, chosen: str, layout: Layout, case: Case) -> Case:
    if chosen != input_name(chosen):  # Several items of a list may share a recipe.
        layout = replace(layout, far=None)
    for name in case.recipes():
        allowed = domain.array(name).allowed_layout(layout if name == chosen else Layout())
        case = case.with_layout(name, allowed)
    return case


def _swapped(first: str, second: str, case: Case) -> Case:
    """Exchanges the values of two tensors."""
    if not {first, second} <= (recipes := case.recipes()).keys():
        return case
    return case.with_values(first, recipes[second].values).with_values(
        second, recipes[first].values
    )


def _with_specials_as(names: Collection[str], value: str, case: Case) -> Case:
    def change(old: Values) -> Values:
        marks = (mark if mark.is_finite else replace(mark, value=value) for mark in old.marks)
        return replace(old, marks=tuple(marks))

    return _changed(case, names, change)


def _holding(names: Collection[str], value: str, case: Case) -> Case:
    last = Mark(value, ((-1, 1),) * 8)
    return _changed(case, names, lambda old: replace(old, marks=(*old.marks, last)))


def _changed(case: Case, names: Collection[str], change: Callable[[Values], Values]) -> Case:
    for name, recipe in case.recipes().items():
        case = case.with_values(name, change(recipe.values)) if name in names else case
    return case
