"""`verify`: a fixed battery, summed up as one answer for each gate."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fuzzkern.cases.battery import battery
from fuzzkern.engine.campaign import Campaign
from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.settings import Limits, Settings
from fuzzkern.spec.gates import GATES
from fuzzkern.store.statistics import Statistics
from fuzzkern.store.workdir import Workdir
from fuzzkern.triage.finding import Finding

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

    @property
    def passed(self) -> bool:
        """No gate failed, and most cases could be judged."""
        return not self.findings and self.statistics.tested and self.statistics.arch_tested


def run_battery(target: TargetInfo, drawn: int, limits: Limits) -> Verification:
    fixed = len({case.dumps() for case in battery(target.domain)})
    settings = Settings(cases=fixed + drawn, repeat_share=1.0, battery=True, limits=limits)
    with tempfile.TemporaryDirectory(prefix="fuzzkern-") as folder:
        progress = Campaign([target], settings, Workdir(Path(folder))).run()
    statistics, findings = progress.targets[0], list(progress.findings.values())
    gates = {gate: gate_result(gate, statistics, findings) for gate in GATES}
    return Verification(statistics, gates, findings)


def gate_result(gate: str, statistics: Statistics, findings: Sequence[Finding]) -> GateResult:
    cases, waivers = statistics.counts[gate], statistics.waivers
    if failed := [own for own in findings if own.gate == gate]:
        return GateResult("fail", cases, failed[0].violation.message)
    if gate in waivers:
        return GateResult("waived", cases, waivers[gate])
    if reason := statistics.inapplicable.get(gate):
        return GateResult("not applicable", 0, reason)
    if not statistics.tested:
        return GateResult("not tested", cases, "most cases could not be judged")
    if gate == "RES-02" and not statistics.arch_tested:
        return GateResult("not tested", 0, "no case could be compiled for --arch")
    if gate == "RES-02" and not cases and statistics.counts["RUN-01"]:
        return GateResult("not applicable", 0, "no Triton kernel was launched")
    if not cases:
        why = "another failure hides it" if findings else "no judged case exercised it"
        return GateResult("not tested", 0, why)
    waived = (f"{key} is waived: {why}" for key, why in waivers.items() if key.startswith(gate))
    return GateResult("pass", cases, "; ".join(waived))
