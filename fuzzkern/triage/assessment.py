"""Gives one failing case its severity: at a glance, and then with the experiments that it needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import garbage
from fuzzkern.inputs.array import LAYOUT_ASPECTS
from fuzzkern.model.case import Case, Values
from fuzzkern.model.executor import Effort, ExecRequest, Executor, When, verdict_of
from fuzzkern.model.gates import GATES
from fuzzkern.model.rating import VISIBLE, Circumstances, Reason, rate, share
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import Violation
from fuzzkern.triage.challenges import rescaled

_VALUE_ASPECTS = frozenset(("values", "subnormal", "nonfinite", "same", garbage.ASPECT))
_BY_MASK = (Reason.MASK, Reason.NOT_FINITE, Reason.WRONG_IF_UNUSUAL, Reason.IMPRECISE)
_BY_SCALE = (Reason.WRONG, Reason.WRONG_IF_UNUSUAL, Reason.IMPRECISE)
_FEW_ELEMENTS = 16
"""A result with fewer may be near zero by luck, which makes any error look large."""
_ROOMY = 4
_ALLOWANCE = 3e6
"""Estimated microseconds, for a case that only serves to show what the reference gives."""


@dataclass(frozen=True)
class Failure:
    """A failing case, with all that its severity depends on."""

    case: Case
    violation: Violation
    circumstances: Circumstances

    @property
    def reason(self) -> Reason:
        return rate(self.violation, self.circumstances)

    @property
    def severity(self) -> Severity:
        return self.reason.severity

    @property
    def is_minor(self) -> bool:
        return self.severity is Severity.MINOR

    @property
    def share(self) -> float:
        """The error as a share of the result's scale; 1 for a harm that has no size."""
        harm = self.violation.harm
        if self.violation.kind not in ("value", "repeat", "order"):
            return 1.0
        return share(harm, self.circumstances) if harm else self.violation.drift

    def given(self, **learned: Any) -> Failure:
        """Returns it with these fields of `Circumstances` set."""
        return replace(self, circumstances=self.circumstances._replace(**learned))


def estimated(case: Case, violation: Violation, domain: Domain) -> Failure:
    """Runs nothing. `checked` may lower this severity, and never raises it."""
    present = aspects(case, domain)
    holders = _holders(case)
    circumstances = Circumstances(
        odd_values=not _VALUE_ASPECTS.isdisjoint(present),
        odd_layout=not LAYOUT_ASPECTS.isdisjoint(present),
        is_far="far" in present,
        nonfinite="nonfinite" in present or bool(holders),
        declares_mask=bool(holders) and all("-inf" in domain.array(n).special for n in holders),
    )
    return Failure(case, violation, circumstances)


def has_odd_values(case: Case, domain: Domain) -> bool:
    return not _VALUE_ASPECTS.isdisjoint(aspects(case, domain))


def checked(failure: Failure, domain: Domain, executor: Executor) -> Failure:
    """Asks the reference, on a few like cases, whether the harm is more than luck."""
    harm, known = failure.violation.harm, failure.circumstances
    if harm is None or not harm.has_budget or GATES[failure.violation.gate].about_memory:
        return failure

    def scales(case: Case) -> dict[str, tuple[float, str]]:
        """Those of the pass that failed. The kernel's answer is not wanted, so it gets no proof."""
        case = case if failure.violation.backward else replace(case, grad=())
        request = ExecRequest(case, effort=Effort.SEARCH, cost_limit=_ALLOWANCE, scales=True)
        request = replace(request, repeats=When.NEVER, witnesses=When.NEVER, gross=VISIBLE)
        return dict(verdict_of(executor, request).scales)

    is_by_inf = known.nonfinite and harm.inputs in ("-inf", "inf")
    is_declared = known.declares_mask and harm.inputs == "-inf"
    if failure.reason in _BY_MASK and is_by_inf and not is_declared:
        variants = (scales(case) for case in _with_other_signs(failure.case, domain))
        if any(held not in ("", "-inf") for each in variants for _, held in each.values()):
            return failure.given(is_mask=False)
    if failure.reason in _BY_SCALE and failure.violation.kind == "value" and harm.roundoff:
        usual = (scales(case) for case in _with_usual_values(failure, domain))
        place = failure.violation.place
        return failure.given(usual_scale=max((s[place][0] for s in usual if place in s), default=0))
    return failure


def _holders(case: Case) -> list[str]:
    """The tensors whose recipes ask for NaN or Inf."""
    return [
        name
        for name, recipe in case.recipes().items()
        if not all(mark.is_finite for mark in recipe.values.marks)
    ]


def _with_other_signs(case: Case, domain: Domain) -> Iterator[Case]:
    """An Inf that is multiplied by another input is no mask, though one sign may make it act so."""
    roomy = {n: dim.nearest(max(case.dims[n], _ROOMY)) for n, dim in domain.dims.items()}
    case = case.with_dims(roomy) if fits(domain, roomy, case.scalars) else case
    yield case
    holder, *_ = _holders(case) or [""]
    for name in case.recipes():
        if name != holder and domain.array(name).floating:
            yield rescaled([name], -1.0, case)


def _with_usual_values(failure: Failure, domain: Domain) -> Iterator[Case]:
    """Random values of the same spread. Beside their result, cancellation magnifies no error."""
    case, harm = failure.case, failure.violation.harm
    for name, recipe in case.recipes().items():
        if domain.array(name).numeric:
            case = case.with_values(name, Values(scale=abs(recipe.values.scale)))
    if case != failure.case:
        yield case
    if harm and harm.total < _FEW_ELEMENTS:
        yield replace(case, seed=case.seed + 1)
