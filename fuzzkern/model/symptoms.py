"""Groups violations into families. One bug shows symptoms of one family only."""

from __future__ import annotations

from fuzzkern.model.gates import GATES
from fuzzkern.model.verdict import Verdict, Violation

WRONG_RESULT = "wrong result"
"""A wrong index gives a wrong number on one case, a lost NaN on the next, and a stray read on a
third. Bugs of this family are told apart by what they depend on, and not by their symptom."""
STATEFUL = "unrepeatable"
HISTORY = "call history"
_INPUT_CHANGED = "input changed or returned"


def family(violation: Violation) -> str:
    """Holds no seed, address or size. For any family but WRONG_RESULT it identifies the bug."""
    match violation.gate, violation.kind:
        case (_, "value") | ("EXC-01" | "EXC-02" | "MEM-02", _) | ("MEM-01", "read"):
            return WRONG_RESULT
        case "MEM-03", "input":
            return _INPUT_CHANGED
        case "ORD-02", "history":
            return HISTORY
        case "ORD-02", _:
            return _INPUT_CHANGED if violation.site == "input" else STATEFUL
        case "CMP-02", _:
            return f"{violation.place} missing"
    return f"{violation.gate}:{violation.kind} {violation.site}".strip()


def is_family(name: str) -> bool:
    """Whether `family` could give this name."""
    gate, _, kind = name.partition(" ")[0].partition(":")
    by_gate = gate in GATES and kind in GATES[gate].kinds
    named = name in (WRONG_RESULT, STATEFUL, HISTORY, _INPUT_CHANGED)
    return named or by_gate or name.endswith(" missing")


def leading(verdict: Verdict) -> list[Violation]:
    """One violation for each family: the one furthest upstream."""
    chosen: dict[str, Violation] = {}
    for violation in sorted(verdict.violations, key=lambda v: v.backward):
        chosen.setdefault(family(violation), violation)
    return list(chosen.values())


def of_family(verdict: Verdict, name: str) -> Violation | None:
    return next((v for v in leading(verdict) if family(v) == name), None)


def same_symptom(first: Violation, second: Violation) -> bool:
    if family(first) != family(second):
        return False
    memory = first.gate.startswith("MEM") and first.gate == second.gate
    return first.backward == second.backward and (first.kind == second.kind or memory)


def hides_results(violation: Violation) -> bool:
    """Whether it keeps some results from being compared, and so may hide any other violation."""
    stopped = violation.gate == "MEM-01" and bool(violation.site)
    malformed = violation.kind in ("count", "shape", "missing")
    return stopped or malformed or violation.gate.startswith(("RUN", "RES"))


def hidden_by(stored: Violation, verdict: Verdict) -> Violation | None:
    """Another violation in a replay, because of which the stored one could not have shown."""
    for violation in verdict.violations:
        no_backward = stored.backward and violation.kind == "dtype"
        if no_backward or (hides_results(violation) and violation.backward <= stored.backward):
            return violation
    return None


def recurs(stored: Violation, verdict: Verdict) -> Violation | None:
    """The stored violation in a replay, allowing for edits to the code since."""
    for seen in verdict.violations:
        if family(seen) == family(stored) == WRONG_RESULT:
            # A stray read gives whatever lies there: a wrong value, a NaN, or MEM-01 itself.
            garbage = "MEM" in (seen.gate[:3], stored.gate[:3]) and seen.backward == stored.backward
            if garbage or (seen.place, seen.kind) == (stored.place, stored.kind):
                return seen
        elif family(seen) == family(stored):
            return seen
        elif (seen.gate, seen.kind) == (stored.gate, stored.kind):
            # The line moved to another file or was reworded; an exception's text must still match.
            if seen.kind != "exception" or seen.message == stored.message:
                return seen
    return None
