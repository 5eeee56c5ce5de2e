"""Turns the way a worker ended into a verdict on the case that it was running."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from fuzzkern.errors import InternalError
from fuzzkern.fuzzer.sizes import SMALL_CASE, takes_much_memory
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.loading import is_user_code
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.workers.signals import SELF_SENT, STOP_SIGNALS

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@dataclass(eq=False)
class Death(Exception):
    how: str
    """"ended" by itself, "failed" in the fuzzer's own code, or killed for "timeout" or "memory"."""
    detail: str
    code: int
    phase: Phase
    case: bytes
    log: str

    def __str__(self) -> str:
        if self.how == "timeout":
            return f"it did not return within {self.detail}"
        if self.how == "memory":
            return f"it took more than {self.detail} of host memory"
        if self.how == "failed":
            return f"fuzzkern itself failed:\n{self.detail}"
        if self.code < 0:
            return f"the process died of {signal.Signals(-self.code).name}"
        return f"the process exited with status {self.code}"

    @property
    def came_from_outside(self) -> bool:
        """Whether a person, a scheduler or the system, short of memory, stopped the worker."""
        return self.how == "ended" and -self.code in STOP_SIGNALS and SELF_SENT not in self.log

    def verdict(self, case: Case, domain: Domain) -> Verdict:
        """The verdict on the case that was running. Raises InternalError if fuzzkern failed."""
        if self.how == "failed":
            raise InternalError(self.detail, case.dumps())
        compiler_crashed = self.phase == Phase.COMPILING and self.how == "ended"
        in_kernel = self.phase == Phase.KERNEL or compiler_crashed
        too_large = self.how == "memory" and domain.elements(case.dims) >= SMALL_CASE
        if case.is_large and self.how in ("memory", "timeout"):
            option = "--large-gb" if takes_much_memory(case, domain) else "--memory-gb"
            option = option if self.how == "memory" else "--timeout"
            return Verdict("invalid", note=f"on a large case, {self}; {option} raises that limit")
        if not in_kernel or too_large:
            compiling = self.phase in (Phase.COMPILING, Phase.PROBING)
            where = "while compiling" if compiling else "outside the kernel"
            where = "in the kernel, on a large case" if too_large else where
            return Verdict("invalid", note=f"{where}, {self}")
        location, function = self.last_frame()
        message = f"in the kernel, {self}"
        if self.how == "timeout":
            violation = Violation("RUN-02", "hang", "", message, location=location)
        elif self.how == "memory":
            violation = Violation("RUN-01", "memory", "", message)
        elif self.code < 0:
            site = f"{signal.Signals(-self.code).name} {function}"
            violation = Violation("RUN-01", "signal", "", message, site, location)
        else:
            violation = Violation("RUN-01", "exit", "", message)
        return Verdict("judged", (violation,)).after_calls(case.earlier_calls)

    @property
    def stack(self) -> list[tuple[str, str, str]]:
        """The file, line and function of each frame that it logged as it died, innermost first."""
        _, found, dump = self.log.rpartition("Fatal Python error")
        return _FRAME.findall(dump.rpartition("Current thread")[2]) if found else []

    def last_frame(self) -> tuple[str, str]:
        """The innermost frame in the user's code, as `path:line` and `file function`; or empty."""
        for file, line, function in self.stack:
            if is_user_code(file):
                return f"{file}:{line}", f"{Path(file).name} {function}"
        return "", ""
