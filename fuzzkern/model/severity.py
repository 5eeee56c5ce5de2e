"""How much a finding matters. `model/rating.py` works it out from what was measured."""

from __future__ import annotations

from enum import StrEnum

from fuzzkern.errors import UsageError
from fuzzkern.model.names import unknown


class Severity(StrEnum):
    """Equal to its name, but ordered by harm: minor < major < critical."""

    MINOR = "minor"
    MAJOR = "major"
    CRITICAL = "critical"

    def __lt__(self, other: str) -> bool:
        return NAMES.index(self) < NAMES.index(other)

    def __le__(self, other: str) -> bool:
        return NAMES.index(self) <= NAMES.index(other)

    def __gt__(self, other: str) -> bool:
        return not self <= other

    def __ge__(self, other: str) -> bool:
        return not self < other

    @classmethod
    def parse(cls, given: object) -> Severity:
        """Takes a member or its name. Raises UsageError for anything else."""
        if str(given) not in NAMES:
            raise UsageError(unknown("severity", given, NAMES))
        return cls(str(given))


NAMES = tuple(severity.value for severity in Severity)
WORST_FIRST = (Severity.CRITICAL, Severity.MAJOR, None, Severity.MINOR)
"""The order of every listing. None stands for a stored finding that has not been rated yet."""


def reaches(severity: str | None, is_final: bool, least: Severity) -> bool:
    """Whether a finding counts under `--min-severity`. One that may yet prove worse always does."""
    return severity is None or not is_final or least <= severity
