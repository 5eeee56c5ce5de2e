"""Says in one sentence what goes wrong in a finding's worst case, for whom, and how badly."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.harness.domain import Domain
from fuzzkern.model.cause import Cause
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES
from fuzzkern.model.harm import Harm
from fuzzkern.triage import words
from fuzzkern.triage.assessment import Failure
from fuzzkern.triage.attribution import LOST_PRECISION

_LONGEST_MESSAGE, _MOST_ASPECTS = 160, 4
_NEGLIGIBLE = 1e-5
_NOT_FINITE = {
    "minted": "NaN or Inf in {elements} of {place}",
    "spread": "NaN or Inf in {elements} of {place}",
    "class": "another kind of NaN or Inf than the reference's in {elements} of {place}",
    "swallowed": "a finite number where the reference has none, in {elements} of {place}",
    "flushed": "a subnormal treated unlike the reference's in {elements} of {place}",
}


def with_worst(finding: Finding, worst: Failure, domain: Domain) -> Finding:
    """Returns the finding with this as its worst case, and the severity that follows."""
    needs_shape = finding.gate == "CMP-03"
    worst = worst.given(lost_precision=finding.kind in LOST_PRECISION, needs_shape=needs_shape)
    return replace(
        finding,
        severity=worst.severity,
        impact=sentence(worst, domain),
        worst=worst.case,
        worst_violation=worst.violation,
    )


def sentence(worst: Failure, domain: Domain) -> str:
    return f"{_who(worst, domain)} gets {_what(worst)}: {worst.reason.grounds}."


def _who(worst: Failure, domain: Domain) -> str:
    case = worst.case
    sizes = " ".join(f"{name}={size}" for name, size in case.dims.items())
    unusual = words.depends_on(case, domain, Cause(), {})
    inputs = " and ".join(unusual[:_MOST_ASPECTS]) or "ordinary inputs"
    inputs += ", among other things," * (len(unusual) > _MOST_ASPECTS)
    earlier = f", after {case.earlier_calls} earlier call{'s' * (case.earlier_calls > 1)},"
    return f"A caller with {inputs}" + f" at {sizes}" * bool(sizes) + earlier * bool(case.history)


def _what(worst: Failure) -> str:
    violation, harm = worst.violation, worst.violation.harm
    kind, place = violation.kind, "a tile of " * bool(worst.case.periods) + violation.place
    if harm and harm.total:
        if kind in _NOT_FINITE:
            return _NOT_FINITE[kind].format(elements=_elements(harm), place=place)
        if kind == "value":
            return f"{_size(worst, harm)} in {_elements(harm)} of {place}"
        if kind in ("repeat", "order"):
            moved = f"by up to {_percent(worst.share)} its scale" if harm.error else "within budget"
            return f"{_elements(harm)} of {place} changing from call to call, {moved}"
    message = (violation.message.strip().splitlines() or [kind])[0].rstrip(".:")
    if GATES[violation.gate].aborts_call:
        return f"no result ({_shortened(message)})"
    return f"a call in which {_shortened(message.partition(': ')[0])}"


def _shortened(message: str) -> str:
    return message[:_LONGEST_MESSAGE] + "..." * (len(message) > _LONGEST_MESSAGE)


def _elements(harm: Harm) -> str:
    if harm.total == 1:
        return "the one element"
    some = "all" if harm.wrong == harm.total else f"{harm.wrong:,} of the"
    return f"{some} {harm.total:,} elements"


def _size(worst: Failure, harm: Harm) -> str:
    if not harm.roundoff:
        return f"whole numbers that are off by up to {harm.error:.0f}"
    if not harm.error:
        return f"an error of {worst.violation.ratio or 1:.2g} budgets"
    if worst.share < _NEGLIGIBLE:
        return f"an error below {_percent(_NEGLIGIBLE)} the result's scale"
    return f"an error of up to {_percent(worst.share)} the result's scale"


def _percent(share: float) -> str:
    if share >= 10:
        return f"{share:,.0f} times" if share < 1e6 else f"{share:.0e} times"
    return f"{share:.0%} of" if share >= 0.1 else f"{100 * share:.2g}% of"
