"""What `fk.compare` returns, prints, warns of and raises."""

from __future__ import annotations

import textwrap
import warnings
from collections import Counter
from dataclasses import dataclass, field

from fuzzkern.infer.declaration import Declaration
from fuzzkern.model.case import Case, Layout
from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import OUTCOMES, Violation
from fuzzkern.report import text

_NOT_SHOWN = ("harness", "on", "seen", "note")
"""Facts of a finding that say nothing where there is no harness and no workdir."""


class ContractWarning(UserWarning):
    """A comparison passed, but says nothing good about some inputs that may be valid."""


@dataclass(frozen=True)
class Outside:
    """A failure that needs something which the example did not show to be valid."""

    violation: Violation
    needs: tuple[str, ...]
    case: Case | None = None
    """None for the example call."""

    def __str__(self) -> str:
        violation, case = self.violation, self.case
        sizes = " ".join(f"{name}={size}" for name, size in case.dims.items()) if case else ""
        lines = [
            f"{'; '.join(self.needs)}:",
            f"{violation.gate}:{violation.kind} {violation.message.splitlines()[0][:300]}",
            f"case: {sizes} {case.dtype}" if case else "case: the example call",
        ]
        return "\n    ".join(lines)


@dataclass(repr=False)
class Comparison:
    name: str
    seed: int
    declaration: Declaration
    min_severity: Severity = Severity.MINOR
    strict: bool = False
    findings: list[Finding] = field(default_factory=list)
    """Failures inside the observed contract."""
    outside: list[Outside] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """The search's cases by outcome, and how many were judged "inside" the contract."""
    notes: list[str] = field(default_factory=list)
    untested: str = ""
    """Why the run shows nothing about the kernel, if so."""
    by_example: set[str] = field(default_factory=set)
    """The ids of the findings whose case is the example call itself."""
    gaps: list[str] = field(default_factory=list)
    """What could not be tested, though something else was."""

    @property
    def failing(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.reaches(self.min_severity)]

    @property
    def passed(self) -> bool:
        return not (self.failing or self.untested or (self.strict and self.outside))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Comparison {self.name} {'passed' if self.passed else 'FAILED'}>"

    def __str__(self) -> str:
        parts = [*map(self._explained, self.failing)]
        parts += [f"NOT TESTED: {self.untested}"] * bool(self.untested)
        parts += [self.outside_text()] * bool(self.outside)
        lesser = (finding for finding in self.findings if finding not in self.failing)
        parts += [f"below min_severity: {self._explained(finding)}" for finding in lesser]
        counts = ", ".join(f"{self.counts[name]} {name}" for name in OUTCOMES if self.counts[name])
        parts += [
            f"fk.compare inferred for {self.name}:",
            textwrap.indent("\n".join(self.declaration.lines()), "    "),
            *self._layouts(),
            *(f"note: {note}" for note in (*self.notes, *self.gaps)),
            f"{self.counts['cases']} cases round the example{', ' * bool(counts)}{counts};"
            f" {self.counts['inside']} judged inside the observed contract; seed {self.seed}",
        ]
        return text.safe("\n".join(parts))

    def check(self) -> None:
        """Raises AssertionError unless it passed. Else prints it, and warns of what is in doubt."""
        __tracebackhide__ = True
        if not self.passed:
            vars(error := AssertionError(str(self)))["comparison"] = self
            raise error
        print(self)
        doubts = [self.outside_text()] * bool(self.outside)
        for doubt in (*doubts, *(text.safe(f"{self.name}: {gap}") for gap in self.gaps)):
            warnings.warn(doubt, ContractWarning, stacklevel=3)

    def outside_text(self) -> str:
        title = f"{self.name} fails OUTSIDE THE OBSERVED CONTRACT, which may be no bug, given"
        return text.safe("\n  ".join([title, *map(str, self.outside)]))

    def _layouts(self) -> list[str]:
        names = [name for name, spec in self.declaration.inputs.items() if spec.layout != Layout()]
        return [f"note: the example's strides are kept for {', '.join(names)}"] * bool(names)

    def _explained(self, finding: Finding) -> str:
        facts = {k: v for k, v in text.facts(finding).items() if v and k not in _NOT_SHOWN}
        facts["impact"] = finding.impact
        if finding.id in self.by_example:
            facts |= {"case": "the example call", "depends on": "", "worst": ""}
        elif not finding.minimised:
            facts["depends on"] = "not known: the time for shrinking ran out"
        lines = (f"  {k:<10}  {v}".replace("\n", "\n" + " " * 14) for k, v in facts.items() if v)
        return "\n".join(
            [
                f"{text.severity(finding)}: {self.name} breaks {finding.gate}:{finding.kind}",
                *lines,
                "",
            ]
        )
