"""One short run of one target, for `fk.fuzz` and the pytest plugin."""

from __future__ import annotations

import math
import os
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fuzzkern.campaign.campaign import Campaign, Progress
from fuzzkern.errors import UsageError
from fuzzkern.model.architectures import architectures
from fuzzkern.model.severity import Severity
from fuzzkern.store.sharing import claimed
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.settings import Limits, Settings

_DEFAULT_SECONDS = 10.0


@dataclass(frozen=True)
class Budget:
    seconds: float | None = None
    cases: int | None = None
    seed: int | None = None
    workers: int = 1
    timeout: float = Limits.timeout
    arch: str | Iterable[str] = ()
    max_findings: int | None = None
    min_severity: str = "minor"

    def settings(self) -> Settings:
        """Raises UsageError for a value that makes no sense."""
        for name in ("seconds", "timeout", "cases", "workers", "max_findings"):
            value, whole = getattr(self, name), name not in ("seconds", "timeout")
            if value is None and name not in ("timeout", "workers"):
                continue
            if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
                kind = "whole number" if whole else "number"
                raise UsageError(f"{name} must be a positive {kind}, not {value!r}")
        if not isinstance(self.seed, int | None):
            raise UsageError(f"seed must be a whole number, not {self.seed!r}")
        return Settings(
            seed=random.SystemRandom().getrandbits(31) if self.seed is None else self.seed,
            seconds=self.seconds or (None if self.cases else _DEFAULT_SECONDS),
            cases=self.cases,
            workers=self.workers,
            max_findings=self.max_findings,
            min_severity=Severity.parse(self.min_severity),
            limits=Limits(self.timeout, arch=",".join(architectures(self.arch or ()))),
        )


def default_workdir(root: Path) -> Path:
    """Returns the workdir that the commands use, so that they see what was found."""
    return Path(os.environ.get("FUZZKERN_WORKDIR") or root / "crashes")


def run_briefly(target: TargetInfo, settings: Settings, folder: Path) -> Progress:
    workdir = Workdir(folder.expanduser())
    with claimed(workdir, target.name):
        return Campaign([target], settings, workdir).run()
