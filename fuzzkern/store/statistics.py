"""What runs did to a target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Statistics:
    """What has been done to one target, in one run or over all of them."""

    target: str
    source: str
    environment: Mapping[str, str]
    waivers: Mapping[str, str]
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    """Cases, outcomes, and for each gate the cases that exercised it."""
    features: int = 0
    corpus: int = 0
    notes: Mapping[str, str] = field(default_factory=dict)
    """An example reason for each outcome other than "judged"."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """Each Triton kernel launched, and the feedback that it gives."""
    unreached: Mapping[str, list[Any]] = field(default_factory=dict)
    """Each feature inside them that no case reached, with its file, line and source."""
    inapplicable: Mapping[str, str] = field(default_factory=dict)
    """Each gate that the harness rules out, and why."""
    worker_seconds: float = 0.0
    """`seconds` is time on the clock; this adds up that of each search worker."""

    @property
    def tested(self) -> bool:
        return self.counts["judged"] * 2 > self.counts["cases"]

    @property
    def arch_tested(self) -> bool:
        """False if `--arch` was given, and no case could be compiled for it."""
        return bool(self.counts["arch_checked"] or not self.counts["arch_asked"])

    @property
    def cases_per_second(self) -> float:
        return self.counts["cases"] / self.seconds if self.seconds else 0.0


class Sample(NamedTuple):
    """One point of a target's coverage over time. The counts are those of its run."""

    run: int
    time: str
    seconds: float
    cases: int
    features: int
