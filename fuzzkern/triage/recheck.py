"""Answers "is it fixed?" for `recheck`, `repro`, a run, an audit and `fk.check`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fuzzkern.harness.contract import changed_terms, removed_check
from fuzzkern.model import symptoms
from fuzzkern.model.executor import ExecRequest, Executor, verdict_of
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.status import FAILING
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage.analysis import replays_needed


def replay(
    finding: Finding, executor: Executor, contract: str = ""
) -> tuple[Violation | None, Verdict]:
    """Returns the finding's violation if a fresh worker shows it, and the last verdict."""
    request = ExecRequest(finding.case, arch=finding.gate == "RES-02", contract=contract)
    for attempt in range(replays_needed(finding)):
        verdict = verdict_of(executor, replace(request, fresh_process=attempt == 0))
        if found := symptoms.recurs(finding.violation, verdict):
            break
    return found, verdict


def why_unproven(
    finding: Finding, verdict: Verdict, executor: Executor, environment: Mapping[str, str]
) -> str:
    """Returns why a replay without the violation says nothing of the kernel, or "" if it does."""
    then = finding.environment
    is_by_value = finding.violation.kind == "value" or GATES[finding.gate].about_special_values
    if not verdict.is_conclusive or (is_by_value and verdict.has_uncompared_values):
        changed = then.get("harness") != environment.get("harness")
        return "the harness has changed: " * changed + verdict.note
    if other := symptoms.hidden_by(finding.violation, verdict):
        return f"its case now breaks {other.gate} first: {other.message}"
    removed = removed_check(finding.violation, environment.get("contract", ""))
    if removed and finding.status in FAILING:
        return (
            f"the harness no longer has {removed}, by which it was found;"
            f" if that is meant, say `fuzzkern triage {finding.id} ignored --note WHY`"
        )
    terms = changed_terms(then.get("contract", ""), environment.get("contract", ""))
    if terms and finding.status in FAILING and replay(finding, executor, then["contract"])[0]:
        return (
            f"it passes only because the harness has changed its {' and '.join(terms)};"
            f" if that is meant, say `fuzzkern triage {finding.id} ignored --note WHY`"
        )
    return ""


def device_mismatch(finding: Finding, environment: Mapping[str, str]) -> str:
    """Says so if the finding was made on another model of device. Otherwise returns ""."""
    there, here = (each.get("gpu", "the CPU") for each in (finding.environment, environment))
    return f"it was found on {there}, and this is {here}" if there != here else ""


def why_not_fixed(
    finding: Finding, verdict: Verdict, executor: Executor, environment: Mapping[str, str]
) -> str:
    """Returns "" if a replay without the violation is enough to mark the finding fixed."""
    unproven = why_unproven(finding, verdict, executor, environment)
    return unproven or device_mismatch(finding, environment)


def remaining(verdict: Verdict, family: str | None) -> list[Violation]:
    """With no stored finding: returns the family's violations, and any that could hide them."""
    return [
        violation
        for violation in verdict.violations
        if family in (None, symptoms.family(violation)) or symptoms.hides_results(violation)
    ]
