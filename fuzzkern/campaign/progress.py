"""The state of a run, for the live display and the final summary."""

from __future__ import annotations

from dataclasses import dataclass, field

from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.statistics import Statistics


@dataclass
class Progress:
    seconds: float = 0.0
    searching: bool = True
    targets: list[Statistics] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    """Those that failed in this run, and are stored. Ignored ones are left out."""
    new: set[str] = field(default_factory=set)
    """Ids of those among them that were unknown, known as fixed, or known as less severe."""
    fixed: dict[str, Finding] = field(default_factory=dict)
    """Findings that this run showed to be fixed."""
    ignored: set[str] = field(default_factory=set)
    """Ids of ignored findings that still fail."""
    warnings: list[str] = field(default_factory=list)
    trouble: str = ""
    """Why the run ended early, if no device stayed fit for use."""

    def counting(self, least: Severity) -> list[Finding]:
        """Returns those of `findings` that make a run fail, given its least severity."""
        return [finding for finding in self.findings.values() if finding.reaches(least)]

    def ranked(self) -> list[Finding]:
        """Returns `findings`, the worst first."""
        return sorted(self.findings.values(), key=lambda finding: finding.rank)

    def warn(self, text: str) -> None:
        """Adds a warning, unless it is among the last 50."""
        if text not in self.warnings[-50:]:
            self.warnings.append(text)
