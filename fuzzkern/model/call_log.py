"""The calls that one search worker has made of its kernel, for failures that depend on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fuzzkern.model.case import Case, EarlierCall

CUT_SHORT = "cut"
"""The line for a call that fuzzkern stopped half way, which may leave a sound kernel confused."""
_KEPT = 4096
"""Cases. Of older ones only the number of calls is kept."""


def log_line(case: str, times: int) -> str:
    """The line for `times` whole calls on a case, given as JSON."""
    return f"{times} {case}"


@dataclass
class CallLog:
    """The supervisor's copy, which grows as the worker sends lines."""

    on_spoiled: Callable[[CallLog], None] = lambda log: None
    has_cut_calls: bool = False
    is_spoiled: bool = False
    """A case failed in this worker and passed in a fresh one, so the worker has to be replaced."""
    _lines: list[str] = field(default_factory=list)
    _forgotten: int = 0

    def extend(self, text: str) -> None:
        lines = text.splitlines()
        self.has_cut_calls |= CUT_SHORT in lines
        self._lines += (line for line in lines if line != CUT_SHORT)
        if len(self._lines) > 2 * _KEPT:  # A new list, since earlier views still use the old one.
            self._forgotten += sum(int(line.partition(" ")[0]) for line in self._lines[:-_KEPT])
            self._lines = self._lines[-_KEPT:]

    def so_far(self) -> CallsBefore:
        return CallsBefore(self, self._lines, len(self._lines), self._forgotten, self.has_cut_calls)

    def spoil(self) -> None:
        self.is_spoiled = True
        self.on_spoiled(self)


@dataclass(frozen=True, eq=False)
class CallsBefore:
    """A view of a log as it was when a suspect arose. Making one copies nothing."""

    log: CallLog
    lines: list[str]
    count: int
    forgotten: int
    """Calls older than the lines."""
    has_cut_calls: bool

    def latest(self, count: int) -> tuple[EarlierCall, ...]:
        """The calls on the last `count` cases, oldest first."""
        lines = (
            line.partition(" ") for line in self.lines[max(self.count - count, 0) : self.count]
        )
        return tuple(EarlierCall(Case.loads(case), int(times)) for times, _, case in lines)
