"""Looks a failure up among the known findings, by the tests of triage/identity.py."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import WRONG_RESULT
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import Violation
from fuzzkern.triage import facts, identity
from fuzzkern.triage.analysis import FailureAnalysis

_IDENTITY = ("id", "hits", "status", "found_at_case", "original", "first_seen", "covers")
_HARM = ("severity", "impact", "worst", "worst_violation")


def likely_duplicate(
    findings: Iterable[Finding], domain: Domain, case: Case, violation: Violation
) -> tuple[Finding | None, bool]:
    """Before any experiment: returns the likeliest match, and whether it is certain."""
    present, likely = tuple(aspects(case, domain)), None
    for known in findings:
        same_family = known.family == symptoms.family(violation)
        if same_family and known.family != WRONG_RESULT:
            return known, True
        if identity.accounts_for(known, case, violation, domain):
            return known, True
        if same_family and identity.same_site(known, violation):
            if {*known.cause.aspects} - {*present}:
                continue  # It may be a plainer way to the same fault.
            return known, True
        if identity.might_account_for(known, present, case, violation):
            likely = known
        elif known.violation.gate == violation.gate == "MEM-01" and known.cause.primary == "far":
            likely = known if case.is_far else likely
        elif known.cause.has_races and violation.kind == "order":
            likely = likely if facts.explains(known.cause, case, domain) is False else known
    return likely, False


def evident_duplicate(findings: Iterable[Finding], analysis: FailureAnalysis) -> Finding | None:
    """Before the shape is shrunk: returns a match that needs no more aspects than this failure."""
    cause = analysis.outline()
    for known in findings:
        if known.cause.primary != cause.primary or len(cause.aspects) < len(known.cause.aspects):
            continue
        if cause.primary == "plain":
            if identity.might_account_for(known, (), analysis.case, analysis.violation):
                return known
        elif identity.same_bug(known, cause, analysis.case, analysis.violation):
            return known
    return None


def proven_duplicate(findings: Iterable[Finding], finding: Finding) -> Finding | None:
    """Once a finding is minimised: returns another that is the same bug."""
    for known in findings:
        if known.id != finding.id and (known.status == "waived") == (finding.status == "waived"):
            if identity.same_bug(known, finding.cause, finding.case, finding.violation):
                return known
    return None


def merged(known: Finding, duplicate: Finding) -> Finding:
    """Returns `known` with the duplicate's hits, and with its case if that is worse or simpler."""
    both = replace(known, hits=known.hits + duplicate.hits)
    is_worse = _severity(duplicate) > _severity(known)
    is_simpler = not known.minimised or len(duplicate.cause.aspects) < len(known.cause.aspects)
    is_noise = _severity(duplicate) is Severity.MINOR < _severity(known)
    if known.family != duplicate.family and (known.cause.has_races or duplicate.cause.has_races):
        # A wrong result has the plainer case and rule, where a race needs programs to collide.
        wrong, worse = (
            known if known.cause.has_races else duplicate,
            duplicate if is_worse else known,
        )
        return _with(_with(wrong, worse, _HARM), both, _IDENTITY)
    if is_worse or (is_simpler and not is_noise):
        is_lesser = _severity(duplicate) < _severity(known)
        return _with(duplicate, both, _IDENTITY + _HARM * is_lesser)
    rule = known.cause.rule
    if rule and duplicate.cause.primary == "plain" and not rule.holds(duplicate.case.dims):
        return replace(both, cause=replace(known.cause, rule=None))  # It missed a failing shape.
    return both


def _with(finding: Finding, donor: Finding, fields: Iterable[str]) -> Finding:
    return replace(finding, **{name: getattr(donor, name) for name in fields})


def _severity(finding: Finding) -> Severity:
    return finding.severity or Severity.MINOR


def distinct_findings(
    findings: Iterable[Finding], domain: Domain, case: Case, violation: Violation
) -> list[Finding]:
    """Returns those that this failure is not, and that shrinking must not turn it into."""
    present = tuple(aspects(case, domain))
    return [
        known
        for known in findings
        if not identity.accounts_for(known, case, violation, domain)
        and (
            not known.cause.slight
            or identity.stands_out(violation, present, known)
            or identity.is_far_worse(violation, known.violation)
        )
    ]
