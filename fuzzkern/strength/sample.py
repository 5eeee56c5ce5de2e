"""One case as it ran, on the unchanged kernels or on a mutant."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuzzkern.harness.target import Target
from fuzzkern.model.executor import ExecRequest, ExecResult
from fuzzkern.model.trace import Mode, Trace
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.oracle import outputs
from fuzzkern.strength.coverage import UNPROBED, entered
from fuzzkern.strength.known import Known, traits

Results = Mapping[str, torch.Tensor | None]


@dataclass
class Sample:
    request: ExecRequest
    result: ExecResult = field(init=False)
    trace: Trace = field(default_factory=Trace)
    results: Results = field(default_factory=dict)
    error: BaseException | None = None
    has_error: bool = False

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @property
    def passed(self) -> bool:
        """Whether it broke no gate, unless by differing from call to call, as atomics make it."""
        return self.verdict.outcome == "judged" and all(map(is_by_chance, self.verdict.violations))

    @cached_property
    def digest(self) -> str:
        return "" if self.verdict.device_lost else outputs.digest(self.results)

    @cached_property
    def features(self) -> set[str]:
        """With one for each function that was launched, or was a kernel's argument."""
        found = set(self.trace.features)
        passed = [feature.rpartition("=")[2] for feature in found if "=" in feature]
        launched = [function.__name__ for function in self.trace.kernels]
        if any(self.trace.feedback[name].startswith(Mode.PLAIN.value) for name in launched):
            found.add(UNPROBED)
        return found | {entered(name) for name in (*launched, *passed) if name.isidentifier()}

    def without_tensors(self) -> Sample:
        """Keeps the digest of its results, and lets go of them."""
        self.digest, self.results, self.error = self.digest, {}, None
        return self

    def known(self, target: Target) -> Known:
        case, builds = self.request.case, dict[str, str]()
        for launch in self.trace.launched:
            if launch.count:
                name = launch.kernel.name
                config = self.trace.configs.get(name, "")
                builds[name] = " ".join((case.dtype, config, *sorted(launch.features)))
        described = sorted(self.features), traits(case, target.domain), case.dtype, builds
        return Known(case.dumps(), *described, self.verdict.cost, self.passed)


def is_by_chance(violation: Violation) -> bool:
    return (violation.gate, violation.kind) == ("ORD-02", "repeat")


def difference(results: Results, usual: Results) -> str:
    """Describes the result that differs most. Empty if only the signs of zeros do."""
    gaps = {}
    for place, got in results.items():
        if got is not None and (want := usual.get(place)) is not None and got.numel():
            got, want = got.double(), want.double()
            is_same = (got == want) | (got.isnan() & want.isnan())
            gap = (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max()
            scale = want.nan_to_num(0, 0, 0).abs().max()
            gaps[place] = float(gap / scale if scale else gap)
    place = max(gaps, key=lambda place: gaps[place], default="")
    if gaps.get(place) == math.inf:
        return f"{place} differs in its NaN or Inf"
    return f"{place} differs by {gaps[place]:.1e} of its scale" if gaps.get(place) else ""
