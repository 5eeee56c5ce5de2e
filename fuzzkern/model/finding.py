"""A finding: one bug, with its smallest known case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fuzzkern.model.case import Case
from fuzzkern.model.gates import is_tolerance_free
from fuzzkern.model.rules import ShapeRule
from fuzzkern.model.symptoms import family
from fuzzkern.model.verdict import Violation


@dataclass(frozen=True)
class Cause:
    """What a failure depends on."""

    aspects: tuple[str, ...] = ()
    """In order of precedence; see fuzzer/aspects.py."""
    places: tuple[str, ...] = ()
    rule: ShapeRule | None = None
    """Exactly the shapes that fail, where one short rule says so."""
    by_shape: bool = False
    """It is gone at an ordinary shape."""
    slight: bool = False
    """The errors are of the size that lost precision gives, or come and go with the values."""

    @property
    def primary(self) -> str:
        return self.aspects[0] if self.aspects else "plain"


@dataclass(frozen=True)
class Finding:
    id: str
    target: str
    source: str
    gate: str
    kind: str
    violation: Violation
    """As the gates report it for `case`, before attribution."""
    case: Case
    original: Case
    found_at_case: int
    reproduced: tuple[int, int]
    """k of n replays in a fresh worker."""
    cause: Cause = Cause()
    depends_on: tuple[str, ...] = ()
    """The cause in words."""
    minimised: bool = False
    hits: int = 1
    status: str = "open"
    merged_into: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    first_seen: str = ""
    last_seen: str = ""
    note: str = ""
    """What the person who last marked it wrote."""

    @property
    def family(self) -> str:
        return family(self.violation)

    @property
    def tolerance_free(self) -> bool:
        return is_tolerance_free(self.gate, self.kind)

    @property
    def flaky(self) -> bool:
        return self.reproduced[0] < self.reproduced[1]

    def waiver(self, waivers: Mapping[str, str]) -> str | None:
        """Returns the key of the waiver that covers its gate and kind."""
        return replace(self.violation, gate=self.gate, kind=self.kind).waiver(waivers)
