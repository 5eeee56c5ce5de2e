"""`verify`: a fixed battery, summed up as one answer for each gate."""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from fuzzkern.campaign.campaign import Campaign
from fuzzkern.campaign.compilers import compiling_ahead
from fuzzkern.campaign.fleet import Fleet
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.battery import battery
from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES, NO_REFERENCE
from fuzzkern.model.severity import Severity
from fuzzkern.model.statistics import REMARK, Statistics
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.catalogue import TargetInfo
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits, Settings

DRAWN_CASES = 300
"""After the fixed ones."""
Status = Literal["pass", "fail", "waived", "not applicable", "not tested"]


@dataclass(frozen=True)
class GateResult:
    status: Status
    cases: int
    """Those that exercised the gate."""
    detail: str = ""


@dataclass(frozen=True)
class Verification:
    statistics: Statistics
    gates: Mapping[str, GateResult]
    findings: Sequence[Finding]
    """The worst first."""
    min_severity: Severity = Severity.MINOR

    @property
    def failing(self) -> list[Finding]:
        """The findings that count, which are those of `min_severity` or worse."""
        return [finding for finding in self.findings if finding.reaches(self.min_severity)]

    @property
    def passed(self) -> bool:
        """No finding counts, and the target was tested."""
        return not self.failing and self.statistics.tested and self.statistics.arch_tested


def run_battery(
    target: TargetInfo,
    drawn: int,
    limits: Limits,
    watch: Callable[[int, int], None] = lambda done, total: None,
    min_severity: Severity = Severity.MINOR,
) -> Verification:
    """`watch` is told often how many cases are done, and of how many."""
    total = len({case.dumps() for case in battery(target.domain)}) + drawn
    settings = Settings(
        cases=total, repeat_share=1.0, battery=True, limits=limits, min_severity=min_severity
    )
    spare = Fleet([target.zygote], len(os.sched_getaffinity(0))).spare_workers
    new_executor = partial(WorkerExecutor, target, replace(limits, arch=""), None)
    with (
        tempfile.TemporaryDirectory(prefix="fuzzkern-") as folder,
        compiling_ahead(new_executor, _varied(target.domain, drawn) if spare else (), spare),
    ):
        campaign = Campaign([target], settings, Workdir(Path(folder)))
        progress = campaign.run(
            lambda now: watch(sum(each.counts["cases"] for each in now.targets), total)
        )
    statistics, findings = progress.targets[0], progress.ranked()
    gates = {gate: gate_result(gate, statistics, findings) for gate in GATES}
    return Verification(statistics, gates, findings, min_severity)


def _varied(domain: Domain, drawn: int) -> list[Case]:
    """One case for each size and dtype, which is what most kernels are compiled anew for."""
    at = mutate.Context(domain, random.Random(0))
    cases = [*battery(domain), *(mutate.fresh(at) for _ in range(drawn // 4))]
    kinds = {(str(case.dims), case.dtype): case for case in reversed(cases) if not case.is_far}
    return [case for case in cases if kinds.get((str(case.dims), case.dtype)) is case]


def gate_result(gate: str, statistics: Statistics, findings: Sequence[Finding]) -> GateResult:
    cases, waivers = statistics.counts[gate], statistics.waivers
    if failed := [finding for finding in findings if finding.gate == gate]:
        return GateResult("fail", cases, failed[0].violation.message)
    if gate in waivers:
        return GateResult("waived", cases, waivers[gate])
    if reason := statistics.inapplicable.get(gate):
        return GateResult("not tested" if reason == NO_REFERENCE else "not applicable", 0, reason)
    if not statistics.mostly_judged:
        return GateResult("not tested", cases, "most cases could not be judged")
    if gate == "RES-02" and not statistics.arch_tested:
        return GateResult("not tested", 0, "no case could be compiled for --arch")
    if gate == "RES-02" and not cases and statistics.counts["RUN-01"]:
        return GateResult("not applicable", 0, "no Triton kernel was launched")
    if gate == "OPS-01" and not cases and statistics.counts["RUN-01"]:
        if gaps := [remark for remark in statistics.noted(REMARK) if gate in remark]:
            return GateResult("not tested", 0, gaps[0])
        return GateResult("not applicable", 0, "no custom operator was called")
    if not cases:
        why = "another failure hides it" if findings else "no judged case exercised it"
        return GateResult("not tested", 0, why)
    waived = (f"{key} is waived: {why}" for key, why in waivers.items() if key.startswith(gate))
    return GateResult("pass", cases, "; ".join(waived))
