"""What the oracle says about a case. Plain data, free of torch, sent between processes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from fuzzkern.model.gates import GATES, is_tolerance_free
from fuzzkern.model.harm import Harm

Outcome = Literal["judged", "invalid", "rejected", "undecidable", "unsettled"]
OUTCOMES: tuple[Outcome, ...] = ("judged", "invalid", "rejected", "undecidable", "unsettled")
"""An undecidable case has no float32 answer. An unsettled one looked wrong, but has no budget."""
IN_THE_REFERENCE = "(in the reference)"
"""Ends the note of a case on which the reference failed."""


@dataclass(frozen=True)
class Violation:
    gate: str
    """A wrong value is CMP-01 or CMP-02 until triage has found what it depends on."""
    kind: str
    place: str
    """The result, input or kernel concerned; may be empty."""
    message: str
    site: str = ""
    """Identifies the code at fault, in terms that outlast an edit elsewhere in the file."""
    location: str = ""
    """`file:line`, where known."""
    ratio: float | None = None
    """For a wrong value: error over budget."""
    drift: float = 0.0
    """For a wrong value: the error, relative to the result's largest element."""
    backward: bool = False
    harm: Harm | None = field(default=None, compare=False)
    """What its severity is worked out from; None if it was not measured."""

    def __post_init__(self) -> None:
        if isinstance(self.harm, Mapping):  # From JSON.
            object.__setattr__(self, "harm", Harm(**self.harm))

    @property
    def tolerance_free(self) -> bool:
        return is_tolerance_free(self.gate, self.kind)

    def waiver(self, waivers: Mapping[str, str]) -> str | None:
        """The key of the waiver that covers this violation."""
        return next(
            (key for key in (f"{self.gate}:{self.kind}", self.gate) if key in waivers), None
        )


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    violations: tuple[Violation, ...] = ()
    """Tolerance-free ones first."""
    note: str = ""
    """Why the case was not judged."""
    waived: tuple[str, ...] = ()
    exercised: tuple[str, ...] = ()
    """The optional checks that ran, such as "gradients" and "repeats"."""
    ratio: float = 0.0
    """The largest error over budget; an upper bound if it is below 1."""
    drift: float = 0.0
    """The largest error of a result, relative to that result's largest element."""
    cost: float = 0.0
    witness_cost: float = 0.0
    """A part of `cost`."""
    proof_cost: float = 0.0
    """What a wrong value's witnesses cost. It is no part of `cost`, lest a search shun bugs."""
    witnesses: int = 0
    output_shapes: tuple[tuple[int, ...], ...] = ()
    config_count: int = 1
    configs: Mapping[str, str] = field(default_factory=dict)
    device_lost: bool = False
    gradients: tuple[str, ...] = ()
    """The inputs whose gradients were compared."""
    remark: str = ""
    """About the reference; see executors/remarks.py."""
    digest: str = ""
    """A checksum of the kernel's results, if something is wrong or the judgement is final."""
    outputs: str = ""
    """If something is wrong: an excerpt of the kernel's results, as JSON."""
    scales: Mapping[str, Any] = field(default_factory=dict)
    """If asked for: by place, the reference's largest finite size and its `NonFinite`."""

    @property
    def is_conclusive(self) -> bool:
        """Whether a violation that it does not list is known to be absent, or hidden by another."""
        return self.outcome in ("judged", "rejected")

    @property
    def blames_reference(self) -> bool:
        """Whether the case is invalid because the reference raised, or faulted the device."""
        return self.note.endswith(IN_THE_REFERENCE)

    @property
    def has_uncompared_values(self) -> bool:
        """Whether a large case was judged but for some results, which `note` then names."""
        return self.outcome == "judged" and bool(self.note) and not self.violations

    def after_calls(self, calls: int) -> Verdict:
        """Returns the verdict with its first violation restated as ORD-02, if calls came before."""
        if not (calls and self.violations):
            return self
        first = self.violations[0]
        message = f"after {calls} earlier call{'s' * (calls > 1)}, {first.message}"
        symptom = first.gate if GATES[first.gate].aborts_call else "results"
        violation = Violation("ORD-02", "history", first.place, message, symptom, first.location)
        return replace(self, violations=(violation,))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Verdict:
        violations = tuple(Violation(**violation) for violation in data["violations"])
        return cls(**{**data, "violations": violations})
