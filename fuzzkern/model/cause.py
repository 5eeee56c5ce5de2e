"""What a failure depends on, and what would make it go away."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from fuzzkern.model.case import tuples
from fuzzkern.model.predicate import DTYPE, Predicate
from fuzzkern.model.rules import Condition, ShapeRule


@dataclass(frozen=True)
class Cause:
    """What a failure depends on."""

    aspects: tuple[str, ...] = ()
    """In order of precedence; see fuzzer/aspects.py."""
    places: tuple[str, ...] = ()
    rule: ShapeRule | None = None
    """Shapes at which the ordinary case fails, where one condition for each dim says so."""
    by_shape: bool = False
    """It is gone at an ordinary shape."""
    slight: bool = False
    """The errors are of the size that lost precision gives, or come and go with the values."""
    when: Predicate | None = None
    """The cases that fail. None if no predicate held on fresh cases, or none was sought."""
    lines: tuple[str, ...] = ()
    """Source lines that failing cases, and no passing ones, reach in some way; in words."""
    hint: str = ""
    """Advice that was tried, and made the failing cases pass."""
    declaration: str = ""
    """A line of harness that would put the failing cases outside the contract."""
    has_races: bool = False
    """For a wrong result: some of the cases that `when` picks out race, and no others did."""

    @property
    def primary(self) -> str:
        return self.aspects[0] if self.aspects else "plain"

    def has_rule_of(self, other: Cause) -> bool:
        """Whether both failures were shown to need the same conditions, or one of them to occur
        only where the other always does. A dtype alone is too little to go by."""
        ours, theirs = self.when, other.when
        if not (ours and theirs and ours.necessary and theirs.necessary):
            return False
        wider, narrower = sorted((ours, theirs), key=lambda when: len(when.clauses))
        if all(clause.names == {DTYPE} for clause in wider.clauses):
            return False
        is_within = {*wider.clauses} <= {*narrower.clauses}
        return is_within and (wider.sufficient or len(wider.clauses) == len(narrower.clauses))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Cause:
        """Reads the form of any release."""
        known = {f.name: tuples(data[f.name]) for f in fields(cls) if f.name in data}
        if rule := known.get("rule"):
            known["rule"] = ShapeRule({n: Condition(**c) for n, c in rule["conditions"].items()})
        if when := known.get("when"):
            known["when"] = Predicate.from_json(when)
        return cls(**known)
