"""Replays a stored finding on today's code, and says what that proves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal

from fuzzkern.campaign.devices import ManagedDevice
from fuzzkern.campaign.evidence import gather
from fuzzkern.errors import UsageError
from fuzzkern.harness.contract import changed_terms
from fuzzkern.harness.sources import Source, resolve
from fuzzkern.model import status as life
from fuzzkern.model.finding import Finding
from fuzzkern.model.symptoms import hidden_by
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.store.database import Database
from fuzzkern.triage.analysis import replay
from fuzzkern.workers.catalogue import TargetInfo, describe, describe_all
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.launcher import MachineTrouble, WorkerLauncher
from fuzzkern.workers.settings import Limits


@dataclass(frozen=True)
class Rechecked:
    finding: Finding
    """With its status from now on."""
    was: str
    result: Literal["fails", "passes", "unknown", "broken"]
    """"broken" if its harness does not load."""
    detail: str = ""
    violation: Violation | None = None


def recheck(finding: Finding, replayer: WorkerExecutor) -> Rechecked:
    target, was = replayer.target, finding.status
    found, verdict = replay(finding, replayer)
    waiver = replace(finding.violation, gate=finding.gate, kind=finding.kind).waiver(target.waive)
    if waiver and _is_its_harness(finding, target):
        seen = "waived"
    elif found:
        seen = "open"
    elif doubt := unproven(finding, verdict, replayer) or _is_elsewhere(finding, replayer):
        return Rechecked(finding, was, "unknown", doubt)
    else:
        seen = "fixed" if was in life.FAILING else was
    now = replace(finding, source=str(target.source), status=life.after(was, seen))
    return Rechecked(
        now, was, "fails" if found else "passes", found.message if found else "", found
    )


def fresh_evidence(finding: Finding, replayer: WorkerExecutor) -> dict[str, Any]:
    """Empty if time ran out."""
    evidence = gather(replayer, finding)
    return evidence and evidence | {"kernel": replayer.target.environment.get("kernel")}


def recheck_all(
    findings: Sequence[Finding], instead: Sequence[Source], home: WorkerLauncher, database: Database
) -> Iterator[Rechecked]:
    """Stores each result. Given harnesses to use `instead`, it leaves out other targets."""
    given = {own.name: own for own in describe_all(home, instead)} if instead else {}
    chosen = sorted(
        (own for own in findings if own.target in given or not instead),
        key=lambda own: (own.target, own.source),
    )
    for (name, source), group in groupby(chosen, lambda own: (own.target, own.source)):
        try:
            target = given.get(name) or find_harness(home, Source.parse(source, name))
        except UsageError as error:
            yield from (Rechecked(own, own.status, "broken", str(error)) for own in group)
            continue
        for finding in group:
            limits = Limits.restored(finding.environment)
            with contextlib.closing(WorkerExecutor(target, limits, None)) as replayer:
                yield _recheck_and_store(finding, replayer, database)


def find_harness(home: WorkerLauncher, source: Source) -> TargetInfo:
    """That of a stored finding."""
    try:
        resolve(source.location)
    except UsageError as error:
        raise UsageError(f"{error}; if the harness has moved, name it with --target") from None
    (target,) = describe(home, source, check=False)
    return target


def _recheck_and_store(finding: Finding, replayer: WorkerExecutor, database: Database) -> Rechecked:
    seen, environment = recheck(finding, replayer), replayer.target.environment
    if seen.violation:
        try:
            ManagedDevice(replayer.target.zygote).vouch(replayer)
        except MachineTrouble as trouble:
            return Rechecked(
                finding, finding.status, "unknown", f"the machine is at fault: {trouble}"
            )
        if evidence := fresh_evidence(replace(finding, violation=seen.violation), replayer):
            database.save_evidence(finding.id, evidence)
    if seen.violation or seen.finding.status != seen.was:
        with database.transaction():  # A run may have shrunk it, or counted hits, meanwhile.
            latest = database.finding(finding.id)
            now = replace(latest, source=seen.finding.source, status=seen.finding.status)
            database.save(now, environment)
    return seen


def unproven(finding: Finding, verdict: Verdict, replayer: WorkerExecutor) -> str:
    """Why a replay that did not show the violation says nothing about the kernel, if it does."""
    then, now = finding.environment, replayer.target.environment
    if verdict.outcome not in ("judged", "rejected"):
        changed = then.get("harness") != now.get("harness")
        return "the harness has changed: " * changed + verdict.note
    if other := hidden_by(finding.violation, verdict):
        return f"its case now breaks {other.gate} first: {other.message}"
    terms = changed_terms(then.get("contract", ""), now.get("contract", ""))
    if terms and finding.status in life.FAILING and _fails_under_its_contract(finding, replayer):
        return (
            f"it passes only because the harness has changed its {' and '.join(terms)};"
            f" if that is meant, say `fuzzkern triage {finding.id} ignored --note WHY`"
        )
    return ""


def _fails_under_its_contract(finding: Finding, replayer: WorkerExecutor) -> bool:
    replayer.contract = finding.environment["contract"]
    try:
        return replay(finding, replayer)[0] is not None
    finally:
        replayer.contract = ""


def _is_elsewhere(finding: Finding, replayer: WorkerExecutor) -> str:
    """Why a pass here does not prove the finding mended where it was made, if it does not."""
    target, limits = replayer.target, replayer.limits
    there, here = (own.get("gpu", "the CPU") for own in (finding.environment, target.environment))
    arch = Limits.restored(finding.environment).arch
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
