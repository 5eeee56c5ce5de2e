"""The states of a function's comparisons, branches, loops and masks, as features and as aims."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from fuzzkern.fuzzer.expressions import Expression, apply
from fuzzkern.model.formulas import COMPARISONS, FIRST, LAST, NAMED, Formulas, Values

_SMALLEST_NORMAL = 2.0**-126
_CANCELLATION = 2.0**-12
"""A sum cancels if it is this small beside its largest term."""
_EDGES = {"lt": -1, "ge": -1, "le": 1, "gt": 1}
"""The difference of the operands that is next to equality, and gives the other outcome."""


@dataclass(frozen=True)
class Site:
    """A node whose state the search can aim at."""

    index: int
    op: str
    args: tuple[int, ...]
    name: str
    features: dict[str, str]
    """For each state."""


@functools.cache
def sites(formulas: Formulas) -> list[Site]:
    found = []
    for index, (op, args, line, _, _) in enumerate(formulas.nodes):
        name = f"{formulas.name}:{line}:"
        if line and (states := _STATES.get(op)):
            # Loops and masks have features of their own, which probes record in every program.
            name += op if op in ("trips", "mask") else f"{op}{index}"
            found.append(
                Site(index, op, args, name, {state: f"{name}:{state}" for state in states})
            )
    return found


_STATES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_EDGES, ("below", "edge", "equal", "above")),
    **dict.fromkeys(("eq", "ne"), ("equal", "unequal")),
    "test": ("true", "false"),
    "and": ("true",),
    "or": ("false",),
    "trips": ("0", "1", "2", "many"),
    "mask": ("all", "none", "some"),
}


def state_of(site: Site, values: Values) -> tuple[str, float] | None:
    """The state, or "" if the values do not tell, and the difference of the operands. None if the
    node did not run."""
    if (value := values[site.index]) is None:
        return None
    if value != value or site.op == "mask":
        return "", math.nan
    if site.op == "trips":
        return str(int(value)) if value < 3 else "many", math.nan
    if site.op not in COMPARISONS:
        return "true" if value else "false", math.nan
    left, right = values[site.args[0]], values[site.args[1]]
    assert left is not None and right is not None
    gap = left - right
    if not gap:
        return "equal", 0
    if site.op not in _EDGES:
        return "unequal", gap if abs(left) < NAMED else math.nan
    return "edge" if gap == _EDGES[site.op] else "below" if gap < 0 else "above", gap


def condition(
    site: Site, state: str, at: Callable[[int, int], Expression], lane: int
) -> Expression:
    """What puts the site in that state. `at` gives the expression for a node and a lane."""
    if site.op in COMPARISONS:
        left, right = (at(arg, lane) for arg in site.args)
        if state == "edge":
            return apply("eq", left, apply("add", right, _EDGES[site.op]))
        if state in ("equal", "unequal"):
            return apply("eq" if state == "equal" else "ne", left, right)
        op = "lt" if state == "below" else "gt"
        if _EDGES[site.op] != (-1 if state == "below" else 1):
            return apply(op, left, right)
        return apply("and", apply(op, left, right), apply("not", condition(site, "edge", at, lane)))
    own = at(site.index, lane)
    if site.op == "trips":
        return apply("ge", own, 3) if state == "many" else apply("eq", own, int(state))
    if site.op != "mask":
        return own if state == "true" else apply("not", own)
    first, last = at(site.index, FIRST), at(site.index, LAST)
    if state == "none":
        return apply("not", apply("or", first, last))
    if state == "all":
        return apply("and", first, last)
    return apply(
        "or", *(apply("and", a, apply("not", b)) for a, b in ((first, last), (last, first)))
    )


def value_classes(formulas: Formulas, noted: Values) -> list[str]:
    """Features for the intermediate values that overflowed, underflowed, cancelled or tied."""
    found = []
    for index in _measures(formulas):
        if (value := noted[index]) is None:
            continue
        op, args, line, _, _ = formulas.nodes[index]
        if op == "ties":
            kind = "tie" * (value > 1)
        elif not math.isfinite(value):
            kind = "overflow" if value == math.inf else "nan"
        elif args and value < _CANCELLATION * (noted[args[0]] or 0):
            kind = "cancellation"
        else:
            kind = "underflow" * (value < _SMALLEST_NORMAL)
        if kind:
            found.append(f"{formulas.name}:{line}:{kind}")
    return found


@functools.cache
def _measures(formulas: Formulas) -> list[int]:
    return [at for at, node in enumerate(formulas.nodes) if node.op in ("magnitude", "ties")]
