"""Gives a wrong value its gate, by what it depends on."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.cases.aspects import LAYOUT_ASPECTS
from fuzzkern.cases.case import Case, Values
from fuzzkern.cases.sizes import fits
from fuzzkern.oracle.verdict import Violation
from fuzzkern.spec.dtypes import FLOATS, is_narrow
from fuzzkern.triage import symptoms
from fuzzkern.triage.finding import Cause
from fuzzkern.triage.inquiry import Inquiry

_LONG = 128
_LONGEST_PROBE = 4096


def provisional(violation: Violation, cause: Cause) -> tuple[str, str]:
    """The gate and kind that follow from the case alone."""
    if symptoms.family(violation) != symptoms.WRONG_RESULT:
        return violation.gate, violation.kind
    # Ignoring a stride reads the gaps; the mistake is the stride. A wrapped offset is a stray read.
    if cause.primary in LAYOUT_ASPECTS and not (cause.primary == "far" and violation.site):
        return "LAY-01", cause.primary
    if violation.kind == "value" and not violation.backward and cause.primary == "subnormal":
        return "EXC-02", "value"
    return violation.gate, violation.kind


def attribute(inquiry: Inquiry, cause: Cause) -> tuple[str, str]:
    """Runs a few more cases where the cause alone does not settle it."""
    gate, kind = provisional(inquiry.violation, cause)
    if (gate, kind) != ("CMP-01", "value"):
        return gate, kind
    case = inquiry.case
    if is_narrow(case.dtype) and (precise := _narrow_dtype_gate(inquiry, cause)):
        return precise
    if not is_narrow(case.dtype) and _rounds_operands(inquiry, cause):
        return "PRC-02", "operands"
    if "values" in cause.aspects and any(_cancels(r.values) for r in case.recipes().values()):
        return "ORD-03", "value"
    if cause.slight and cause.primary in ("plain", "values") and _grows_with_length(inquiry):
        return "ORD-01", "value"
    shaped = cause.by_shape and "values" not in cause.aspects
    return "CMP-03" if shaped or cause.primary in ("config", "cuts") else "CMP-01", "value"


def _narrow_dtype_gate(inquiry: Inquiry, cause: Cause) -> tuple[str, str] | None:
    """Asks which narrower arithmetic would explain the error, here and on long dims."""
    cases = [inquiry.case, *_stretched(inquiry)]
    if not any(inquiry.fails(case, "dtype") for case in cases):
        blocked = cause.by_shape and max(inquiry.case.dims.values(), default=0) >= _LONG
        return ("PRC-02", "accumulator") if blocked else ("PRC-01", "rounding")
    if not any(inquiry.fails(case, "accumulator") for case in cases):
        return "PRC-02", "accumulator"
    return ("PRC-01", "value") if "dtype" in cause.aspects else None


def _stretched(inquiry: Inquiry) -> list[Case]:
    """Long dims of equal values, on which a narrow accumulator stalls."""
    case, domain = inquiry.case, inquiry.domain
    for name in case.recipes():
        case = case.with_values(name, Values("constant", scale=0.3))
    longer = (case.with_dims({n: dim.nearest(_LONGEST_PROBE)}) for n, dim in domain.dims.items())
    return [own for own in longer if fits(domain, own.dims)]


def _rounds_operands(inquiry: Inquiry, cause: Cause) -> bool:
    """Gone once the inputs have so few bits that tf32 or bfloat16 holds them exactly."""
    if not cause.slight or inquiry.fails(inquiry.case, "bfloat16"):
        return False
    short = inquiry.case
    for name, recipe in short.recipes().items():
        short = short.with_values(name, replace(recipe.values, bits=FLOATS["bfloat16"].bits))
    verdict = inquiry.run(short)
    return verdict.outcome == "judged" and verdict.drift * 30 < inquiry.verdict.drift


def _cancels(values: Values) -> bool:
    return values.pattern == "cancel" or abs(values.shift) > 4 * abs(values.scale)


def _grows_with_length(inquiry: Inquiry) -> bool:
    """It needs a long dim, yet every element still counts: none is dropped or doubled."""
    case, domain = inquiry.case, inquiry.domain
    long_dims = [name for name in domain.free_dims if case.dims[name] >= _LONG]
    if not long_dims:
        return False
    # A threshold in the code makes a cliff: just below it there is next to no error.
    name = max(long_dims, key=lambda name: case.dims[name])
    below = inquiry.run(case.with_dims({name: domain.dims[name].nearest(case.dims[name] * 7 // 8)}))
    return below.drift * 30 > inquiry.verdict.drift
