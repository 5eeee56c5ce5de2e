"""What a case reached, as features. Whether to keep a case is decided from these alone."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fuzzkern.backends import triton
from fuzzkern.model.trace import Trace
from fuzzkern.model.verdict import Verdict
from fuzzkern.workers.channel import Channel
from fuzzkern.workers.search.engines import Engine

_LOWEST_RATIO_OCTAVE = -4
_PROFILE_EVERY = 32
_PROFILE_TRITON_EVERY = 256
"""For a target whose profiles have shown Triton kernels only, which have features of their own."""


class Feedback:
    def __init__(self, libfuzzer: Engine, channel: Channel) -> None:
        self._libfuzzer, self._channel = libfuzzer, channel
        self._seen: set[str] = set()
        self._trace = Trace()
        self._kernels: dict[str, str] = {}
        self._has_other_kernels = False

    @property
    def has_triton(self) -> bool:
        return bool(self._kernels)

    def should_profile(self, cases: int) -> bool:
        """Whether the case after this many takes features from the GPU's launches."""
        only_triton = self.has_triton and not self._has_other_kernels
        return cases % (_PROFILE_TRITON_EVERY if only_triton else _PROFILE_EVERY) == 1

    def inspect(self, trace: Trace) -> None:
        """Tells the supervisor of each kernel that is new, and what could be reached in it."""
        self._trace = trace
        if not trace.feedback.items() <= self._kernels.items():
            self._kernels |= trace.feedback
            sites = triton.possible_features(trace).items()
            possible = {name: (site.file, site.line, site.source) for name, site in sites}
            self._channel.send("kernels", feedback=trace.feedback, possible=possible)

    def reached_new_code(self) -> bool:
        """For the case that is running."""
        return not (self._trace.features <= self._seen and self._libfuzzer.branches() <= self._seen)

    def finish(self, verdict: Verdict | None) -> tuple[set[str], set[str]]:
        """Reports the case to libFuzzer. Returns its features, and those that are new."""
        features, self._trace = self._trace.features | self._libfuzzer.branches(), Trace()
        if verdict is None or verdict.outcome == "invalid":
            features.clear()
        elif verdict.witnesses and verdict.ratio > 0 and not verdict.violations:
            features.add(_closeness(verdict))
        self._libfuzzer.report(features)
        return features, self.note(features)

    def note(self, features: Iterable[str]) -> set[str]:
        """Returns those that are new."""
        new = set(features) - self._seen
        self._seen |= new
        self._has_other_kernels |= any(feature.startswith("launch:") for feature in new)
        return new


def _closeness(verdict: Verdict) -> str:
    """Lets the search climb toward a numerical failure. Witnesses stop once they cover the error,
    so near the budget it is their number that tells how near."""
    if verdict.witnesses > 2:
        return f"witnesses:{verdict.witnesses.bit_length()}"
    return f"ratio:{max(math.floor(math.log2(verdict.ratio) / 2) * 2, _LOWEST_RATIO_OCTAVE)}"
