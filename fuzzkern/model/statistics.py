"""Counts and coverage of one target, and whether they are enough to call it tested."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

UNEXERCISED, PREVENTED = "not exercised: ", "cannot be exercised: "
"""Prefixes of the keys in `Statistics.notes` that name something which the harness declares."""
UNEXPLAINED, REMARK = "unexplained: ", "remark: "
"""Prefixes of the keys that name a stored suspect's file, and a remark on the reference."""
SCREEN = "screen"
"""The key of the note on why value variants ran in a plainer way, or not at all."""


def structures(counts: Mapping[str, int]) -> int:
    """The cases that are no value variants."""
    return counts["cases"] - counts["variants"]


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
    """An example reason for each outcome other than "judged", and other remarks by subject."""
    kernels: Mapping[str, str] = field(default_factory=dict)
    """Each Triton kernel launched, and the feedback that it gives."""
    unreached: Mapping[str, list[Any]] = field(default_factory=dict)
    """Their features that no case reached and some may, each with its file, line and source."""
    inapplicable: Mapping[str, str] = field(default_factory=dict)
    """Each gate that the harness rules out, and why."""
    worker_seconds: float = 0.0
    """`seconds` is time on the clock; this adds up that of each search worker."""
    out_of_reach: Mapping[str, list[Any]] = field(default_factory=dict)
    """The features that are left out of `unreached`, because no case of the harness can."""
    latest: Statistics | None = field(default=None, init=False, compare=False)
    """On totals over several runs: the latest run's own figures, which decide `tested`."""

    @property
    def tested(self) -> bool:
        """Whether the absence of a finding means anything."""
        run = self.latest or self
        obstacles = run.counts["errors"], run.noted(PREVENTED), run.has_loose_suspects
        return run.mostly_judged and not any((*obstacles, run.has_stalled, run.is_mostly_refused))

    @property
    def is_mostly_refused(self) -> bool:
        """Whether the launcher's own checks stopped half the cases, and no finding counts."""
        return 0 < self.run_singly <= 2 * self.counts["refused"] and not self.counts["failing"]

    @property
    def has_stalled(self) -> bool:
        """Whether a reference that did not return took a quarter or more of the search's time."""
        return (
            self.counts["stalled"] > 0 and self.counts["stalled_seconds"] * 4 >= self.worker_seconds
        )

    @property
    def mostly_judged(self) -> bool:
        return (self.counts["cases"] - self.counts["judged"]) * 2 < self.run_singly

    @property
    def run_singly(self) -> int:
        """Structures, and the variants that the screen handed on. Only these can go unjudged."""
        return structures(self.counts) + self.counts["handed_on"]

    @property
    def has_loose_suspects(self) -> bool:
        """Whether suspects recurred or went unexamined, and the target has no failing finding."""
        loose = self.counts["unconfirmed"] > 1 or self.counts["unexamined"] > 0
        return loose and not self.counts["failing"]

    def noted(self, prefix: str) -> dict[str, str]:
        """The notes whose keys start with `prefix`, without it."""
        return {k.removeprefix(prefix): v for k, v in self.notes.items() if k.startswith(prefix)}

    @property
    def arch_tested(self) -> bool:
        """False if `--arch` was given, and no case could be compiled for it."""
        counts = (self.latest or self).counts
        return bool(counts["arch_checked"] or not counts["arch_asked"])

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
