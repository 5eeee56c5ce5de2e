"""Replays a stored finding on today's code, and says what that proves."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from fuzzkern.engine.catalogue import TargetInfo
from fuzzkern.engine.replay import Replayer
from fuzzkern.engine.settings import Limits
from fuzzkern.oracle.verdict import Verdict
from fuzzkern.spec.sources import Source
from fuzzkern.triage import life
from fuzzkern.triage.finding import Finding
from fuzzkern.triage.inquiry import replay


@dataclass(frozen=True)
class Rechecked:
    finding: Finding
    """With its status from now on."""
    result: Literal["fails", "passes", "unknown"]
    detail: str = ""


def recheck(finding: Finding, replayer: Replayer) -> Rechecked:
    target = replayer.target
    found, verdict = replay(finding, replayer)
    moved = replace(finding, source=str(target.source))
    waiver = replace(finding.violation, gate=finding.gate, kind=finding.kind).waiver(target.waive)
    if waiver and _is_its_harness(finding, target):
        status = life.after(finding.status, "waived")
        return Rechecked(replace(moved, status=status), "fails" if found else "passes", "waived")
    if found:
        status = life.after(finding.status, "open")
        return Rechecked(replace(moved, status=status), "fails", found.message)
    if doubt := _doubt(finding, verdict, target, replayer.limits):
        return Rechecked(finding, "unknown", doubt)
    status = "fixed" if finding.status in life.FAILING else finding.status
    return Rechecked(replace(moved, status=status), "passes")


def _doubt(finding: Finding, verdict: Verdict, target: TargetInfo, limits: Limits) -> str:
    """Why a replay that did not show the violation does not prove it mended."""
    there, here = (own.get("gpu", "the CPU") for own in (finding.environment, target.environment))
    arch = Limits.restored(finding.environment).arch
    if verdict.outcome not in ("judged", "rejected"):
        changed = finding.environment.get("harness") != target.environment.get("harness")
        return "the harness has changed: " * changed + verdict.note
    if crash := next((own for own in verdict.violations if own.gate.startswith("RUN")), None):
        return f"its case now breaks {crash.gate} first: {crash.message}"
    if there != here:
        return f"it was found on {there}, and this is {here}"
    if finding.gate == "RES-02" and not {*arch.split(",")} <= {*limits.arch.split(","), ""}:
        return f"it was found with --arch {arch}"
    if not _is_its_harness(finding, target):
        return f"it was found in {finding.source}, which has a target of the same name"
    return ""


def _is_its_harness(finding: Finding, target: TargetInfo) -> bool:
    """The same file, a copy of it, or one that has taken its place."""
    stored = Source.parse(finding.source, finding.target)
    is_copy = finding.environment.get("harness") == target.environment.get("harness")
    is_gone = stored.path is not None and not stored.path.exists()
    return finding.source == str(target.source) or is_copy or is_gone
