"""What `fk.fuzz` returns, and what a failing pytest item prints."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fuzzkern.model.finding import Finding
from fuzzkern.model.severity import Severity
from fuzzkern.model.statistics import Statistics
from fuzzkern.report import text


@dataclass(frozen=True, repr=False)
class Outcome:
    statistics: Statistics
    findings: Sequence[Finding]
    """Those that failed in this run, stored ones included and ignored ones left out."""
    seed: int
    workdir: Path
    warnings: Sequence[str] = ()
    min_severity: Severity = Severity.MINOR

    @property
    def failing(self) -> list[Finding]:
        """The findings that count, which are those of `min_severity` or worse."""
        return [finding for finding in self.findings if finding.reaches(self.min_severity)]

    @property
    def passed(self) -> bool:
        """No finding that counts fails or stays unchecked, and the target was tested."""
        failing = self.failing or self.statistics.counts["unchecked"]
        return not failing and self.statistics.tested and self.statistics.arch_tested

    def check(self) -> None:
        """Raises AssertionError, with each minimised case, unless the target passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        headlines = "; ".join(map(text.headline, self.findings))
        verdict = f"{self.statistics.target} {'passed' if self.passed else 'NOT TESTED'}"
        return f"<Outcome {text.safe(headlines or verdict)}>"

    def __str__(self) -> str:
        parts = [text.explanation(finding) + "\n" for finding in self.failing]
        lesser = (finding for finding in self.findings if not finding.reaches(self.min_severity))
        parts += [f"below {self.min_severity}: {text.headline(finding)}" for finding in lesser]
        parts += [*text.caveats(self.statistics), *self.warnings]
        parts.append(f"{text.counts_line(self.statistics)}; seed {self.seed}")
        if self.findings:
            where = f"{self.findings[0].id} --workdir {shlex.quote(str(self.workdir))}"
            parts.append(f"for a script with the inputs: fuzzkern export {where}")
        return text.safe("\n".join(parts))
