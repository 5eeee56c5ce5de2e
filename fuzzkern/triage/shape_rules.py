"""Reads from a failure's predicate the shapes at which an ordinary case is certain to fail."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.harness.domain import Domain
from fuzzkern.model.predicate import Clause, Facts, Predicate
from fuzzkern.model.rules import Condition, ShapeRule


def shape_rule(when: Predicate | None, domain: Domain, ordinary: Facts) -> ShapeRule | None:
    """None unless the predicate comes down to one condition for each dim.

    `ordinary` holds the recipe facts of a case that is nominal but for its dims.
    """
    if when is None or not when.sufficient:
        return None
    conditions: dict[str, Condition] = {}
    for clause in when.clauses:
        if not clause.names & domain.dims.keys() and clause.holds(ordinary):
            continue
        name = clause.terms[0][0]
        if len(clause.terms) > 1 or name not in domain.dims:
            return None
        if (narrowed := _narrowed(conditions.get(name, Condition()), clause)) is None:
            return None
        conditions[name] = narrowed
    return ShapeRule(conditions)


def _narrowed(condition: Condition, clause: Clause) -> Condition | None:
    is_free = not (condition.modulus or condition.no_power)
    match clause.test, clause.value, clause.modulus:
        case ">", int(value), 0:
            return replace(condition, low=value + 1)
        case "<=", int(value), 0:
            return replace(condition, high=value)
        case "=", int(value), 0:
            return replace(condition, low=value, high=value)
        case "=", int(value), modulus if is_free:
            return replace(condition, modulus=modulus, remainder=value)
        case "!=", 0, modulus if modulus and is_free:
            return replace(condition, modulus=modulus)
        case "power", False, 0 if is_free:
            return replace(condition, no_power=True)
    return None
