"""Says which known findings may take a failure for one of their own.

None takes a worse failure. One that nobody will look at again, being ignored or waived, takes only
what its cause explains. That is decided by *traits*, which are finer than aspects: they name the
input, and tell a last stride from the others, and ties from zeros or large values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case, Layout, Values
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import INPUT_CHANGED, WRONG_RESULT
from fuzzkern.model.layouts import strides
from fuzzkern.model.severity import Severity
from fuzzkern.triage import facts, identity
from fuzzkern.triage.analysis import FailureAnalysis
from fuzzkern.triage.assessment import Failure, estimated

_SHELVED = ("ignored", "waived")
_STRIDINGS = (Layout(step=(2,)), Layout(pad=(1,)), Layout(broadcast=(1,)))
"""One layout for each trait that `_stridings` gives."""
_VALUE_ASPECTS = ("values", "subnormal", "nonfinite")
_BY_PATTERN = {
    **dict.fromkeys(("sparse", "onehot", "integers"), ("zeros", "tiny", "ties")),
    **{"constant": ("ties", "one sign"), "cancel": ("ties",), "wide": ("tiny", "large")},
    **dict.fromkeys(("uniform", "ramp"), ("one sign",)),
}
_ANY_SHAPE, _ROOMY = (5, 5, 5), 3


def is_shelved(finding: Finding) -> bool:
    return finding.status in _SHELVED


def may_absorb(known: Finding, failure: Failure, domain: Domain) -> bool:
    """Whether it may take the failure at all. triage/identity.py says if they are one bug."""
    if known.severity is not None and failure.severity > known.severity:
        return False
    return not is_shelved(known) or explains(known, failure, domain)


def explains(known: Finding, failure: Failure, domain: Domain) -> bool:
    """Whether the failure has what the finding needs, or is of a kind that it is known to cover."""
    violation, case, cause = failure.violation, failure.case, known.cause
    if known.family != symptoms.family(violation):
        return False
    if known.family != WRONG_RESULT:
        if _symptom(failure) in known.covers:
            return True
        is_elsewhere = known.family == INPUT_CHANGED and violation.place != known.violation.place
        kinds = {violation.kind, known.violation.kind}
        return not is_elsewhere and (len(kinds) == 1 or kinds == {"repeat", "order"})
    if identity.same_site(known, violation):
        return True
    if failure.is_minor and _symptom(failure) in {*known.covers, *_own_symptoms(known, domain)}:
        return True
    if known.status == "waived" and known.gate == "LAY-01":  # The waiver is for every input.
        return cause.primary in aspects(case, domain)
    if not identity.reaches(known, violation):
        return False
    present = traits(case, domain)
    if not present.isdisjoint(known.covers):
        return True
    if (by_cause := facts.explains(cause, case, domain)) is not None:
        return by_cause
    if cause.aspects:
        # Minimising has put these into `covers`, before it made the values readable.
        is_recorded = known.minimised and known.severity is not None
        return not (is_recorded or present.isdisjoint(traits(known.case, domain, cause.primary)))
    if cause.rule and not cause.rule.holds(case.dims):
        return False
    return not (cause.slight and identity.stands_out(violation, (*aspects(case, domain),), known))


def is_claimed(known: Finding, variant: Failure, start: Failure, domain: Domain) -> bool:
    """Whether a variant of the failure `start` has run into this other, known bug."""
    if known.severity is Severity.MINOR and not variant.is_minor:
        return False
    if not explains(known, variant, domain):
        return False
    return variant.severity > start.severity or not explains(known, start, domain)


def traits(case: Case, domain: Domain, only: str | None = None) -> set[str]:
    """The ways in which each input is unusual; with `only`, those of that aspect."""
    found = set()
    for aspect, names in aspects(case, domain).items():
        for name in names if only in (None, aspect) else ():
            if aspect == "strides" and name in case.recipes():
                found |= {f"{name}: {each}" for each in _stridings(name, case, domain)}
            elif aspect in _VALUE_ASPECTS and name in case.recipes() and domain.array(name).numeric:
                found |= {f"{name}: {each}" for each in _oddities(case.recipes()[name].values)}
            elif aspect == "scalar" and domain.inputs[name].labels:
                found.add(f"{name}: {case.scalars.get(name)!r}")
            else:
                found.add(f"{name}: {aspect}")
    return found


def covering(known: Finding, failure: Failure, domain: Domain, needs: str = "") -> tuple[str, ...]:
    """Its `covers` once it has absorbed the failure, which was shown to need the aspect `needs`."""
    if is_shelved(known):
        return known.covers
    is_by_symptom = failure.is_minor or known.family != WRONG_RESULT
    further = {_symptom(failure)} if is_by_symptom else traits(failure.case, domain, needs)
    return tuple(sorted({*known.covers, *further}))


def covered_by(analysis: FailureAnalysis, needs: str) -> set[str]:
    """The first `covers` of a finding, whose smallest case needs that aspect most."""
    own = traits(analysis.case, analysis.domain, needs)
    return own | _other_stridings(analysis) if analysis.family == WRONG_RESULT else set()


def _other_stridings(analysis: FailureAnalysis) -> set[str]:
    """For a failure that needs strides: the traits of the other layouts that bring it out too.

    Were it ignored later, that is how a layout that used to work is known to be a new bug.
    """
    domain, case = analysis.domain, analysis.case
    names = aspects(case, domain).get("strides", ())
    if len(names) != 1 or names[0] not in case.recipes():
        return set()
    roomy = {name: dim.nearest(max(case.dims[name], _ROOMY)) for name, dim in domain.dims.items()}
    case = case.with_dims(roomy) if fits(domain, roomy, case.scalars) else case
    if analysis.fails(case.with_layout(names[0], Layout())):
        return set()
    variants = (case.with_layout(names[0], layout) for layout in _STRIDINGS)
    failing = (case for case in variants if analysis.fails(case))
    return {trait for case in failing for trait in traits(case, domain, "strides")}


def _stridings(name: str, case: Case, domain: Domain) -> Iterator[str]:
    shape = domain.shape(name, case.dims) if name in domain.arrays else _ANY_SHAPE
    *outer, last = strides(case.recipes()[name].layout, shape) or (1,)
    if last != 1:
        yield "last stride"
    else:
        yield "outer stride of 0" if 0 in outer else "outer strides"


def _oddities(values: Values) -> Iterator[str]:
    yield from _BY_PATTERN.get(values.pattern, ())
    marks = [float(mark.value) for mark in values.marks]
    for size in (abs(values.scale), *map(abs, marks)):
        yield from ["zeros"] * (size == 0) + ["tiny"] * (size < 1) + ["large"] * (size > 1)
    yield from (repr(mark) for mark in marks if not math.isfinite(mark))
    if values.shift:
        yield from ("one sign", "large") if abs(values.shift) > 1 else ("one sign",)
    if values.scale < 0:
        yield "one sign"
    if values.tied or values.bits or any(map(math.isfinite, marks)):
        yield "ties"


def _symptom(failure: Failure) -> str:
    if symptoms.family(failure.violation) == WRONG_RESULT:
        return failure.reason.name.lower()
    return f"{failure.violation.kind} of {failure.violation.place}"


def _own_symptoms(known: Finding, domain: Domain) -> set[str]:
    cases = (known, known.at_worst())
    return {_symptom(estimated(each.case, each.violation, domain)) for each in cases}
