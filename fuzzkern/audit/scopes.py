"""Tells a failure within the declared task from a failure to generalise."""

from __future__ import annotations

from collections.abc import Sequence

from fuzzkern.audit import cases
from fuzzkern.audit.battery import Battery
from fuzzkern.audit.pair_executor import PairExecutor
from fuzzkern.audit.result import SCOPES, Scope
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.finding import Finding
from fuzzkern.model.verdict import Verdict
from fuzzkern.triage.triager import Suspect


class Scopes:
    """A finding is within the task if its values fail in the task's shape, dtype and layout. Where
    the declared size could not be judged, the reduced one stands in, and the scope says so."""

    def __init__(self, examiner: PairExecutor, battery: Battery) -> None:
        self._examiner, self._battery = examiner, battery
        self._within: Scope = "reduced" if battery.untried else "declared"
        self._dims = battery.base.dims if battery.untried else examiner.plan.declared
        self._known: dict[str, Scope] = {}

    def rank(self, suspect: Suspect) -> tuple[bool, ...]:
        case, battery = suspect.case, self._battery
        odd = bool(aspects(case, self._examiner.domain))
        plain = battery.verdicts.get(battery.ordinary(case.dims).dumps())
        family = symptoms.family(suspect.violation)
        needless = odd and plain is not None and symptoms.of_family(plain, family) is not None
        reshaped = case.dims != battery.base.dims and (needless or not odd)
        outside = case != self._in_task(case)
        return suspect is not battery.imprecise, outside, outside and reshaped, needless

    def of(self, finding: Finding) -> Scope:
        if finding.id not in self._known:
            self._known[finding.id] = self._scope(finding)
        return self._known[finding.id]

    def note_merges(self, findings: Sequence[Finding]) -> None:
        """A finding that has absorbed one within the task is within it."""
        for finding in findings:
            if finding.merged_into and self._known.get(finding.id) in SCOPES[:2]:
                if self._known.get(finding.merged_into) != "declared":
                    self._known[finding.merged_into] = self._known[finding.id]

    def _scope(self, finding: Finding) -> Scope:
        if history := finding.case.history:
            calls = (finding.case, *(earlier.case for earlier in history))
            is_within = all(case == self._in_task(case) for case in calls)
            return self._within if is_within else "generalise"
        tried = (finding.case, finding.original)
        if any(case == self._in_task(case) for case in tried):
            return self._within
        # What is left of its oddities once the needless ones are gone.
        if {"dtype", "same", "strides", "offset", "far"} & {*finding.cause.aspects}:
            if finding.case != cases.in_task(self._examiner.plan, finding.case, finding.case.dims):
                return "generalise"
        verdict = self._judge(finding, self._in_task(finding.case))
        if verdict.outcome not in ("judged", "rejected") and self._within == "declared":
            reduced = cases.in_task(self._examiner.plan, finding.case, self._battery.base.dims)
            fails = symptoms.of_family(self._judge(finding, reduced), finding.family)
            return "reduced" if fails else "generalise"
        if symptoms.of_family(verdict, finding.family) or self._fails_nearby(finding):
            return self._within
        return "generalise"

    def _fails_nearby(self, finding: Finding) -> bool:
        """With a dim as declared that the reduced size cuts short, or with rescaled values."""
        plan, domain = self._examiner.plan, self._examiner.domain

        def fails(case: Case) -> bool:
            return symptoms.of_family(self._judge(finding, case), finding.family) is not None

        for name, dims in cases.sections(plan, domain, self._dims):
            if finding.case.dims[name] > self._dims[name]:
                long = cases.in_task(plan, finding.case, dims)
                if fails(long) and not fails(long.with_dims({name: self._dims[name]})):
                    return True
        # Beside a bug that is known to be within the task, this would prove nothing.
        is_alone = set(self._known.values()) <= {"generalise"}
        if finding.violation.kind != "value" or not is_alone or self._battery.imprecise:
            return False
        return any(map(fails, cases.rescaled(plan, self._in_task(finding.case))))

    def _judge(self, finding: Finding, case: Case) -> Verdict:
        examiner = self._examiner
        known = self._battery.verdicts.get(case.dumps())
        imprecise = self._battery.imprecise
        if imprecise and finding.cause.slight and not finding.cause.aspects:
            examiner.precision, known = None, None if known is not self._battery.first else known
        elif imprecise and case == imprecise.case:
            known = None  # That verdict was given before tf32 was allowed.
        verdict = known or examiner.probe(case, allowance=self._battery.allowance)
        examiner.precision = "tf32" if imprecise else None
        return verdict

    def _in_task(self, case: Case) -> Case:
        return cases.in_task(self._examiner.plan, case, self._dims)
