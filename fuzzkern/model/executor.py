"""What triage needs from the engine: a way to run one case."""

from __future__ import annotations

from typing import Protocol

from fuzzkern.model.case import Case
from fuzzkern.model.verdict import Verdict


class OutOfTime(Exception):
    """The prober's deadline has passed."""


class Executor(Protocol):
    count: int
    """Cases run so far."""

    def probe(
        self,
        case: Case,
        *,
        final: bool = False,
        repeat: bool = True,
        precision: str | None = None,
        allowance: float | None = None,
        arch: bool = False,
    ) -> Verdict:
        """Without `final`, the oracle takes short cuts and a hang is called early.

        A case that costs more than `allowance` comes back invalid. With `arch`, its kernels are
        also compiled for the run's other architectures, which can take seconds.
        """

    def refresh(self) -> None:
        """Makes the next case run in a new process."""
