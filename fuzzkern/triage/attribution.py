"""Gives a wrong value its gate, by what it depends on."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.array import LAYOUT_ASPECTS
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case, Mark, Values
from fuzzkern.model.cause import Cause
from fuzzkern.model.dtypes import FLOAT8_ACCUMULATION, FLOATS, is_float8, is_narrow
from fuzzkern.model.executor import Executor
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import WRONG_RESULT
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.exercised import LONG_REDUCTION, has_long_axis
from fuzzkern.triage import advice
from fuzzkern.triage.analysis import FailureAnalysis

LOST_PRECISION = ("accumulator", "operands", "rounding", "float8")
"""Kinds of finding that a narrower format has been shown to explain."""
_LONGEST_PROBE = 4096
WRONG_VALUE = "CMP-01", "value"
"""The gate and kind that further experiments may replace with more telling ones."""
GROSS_DRIFT = 0.3
"""An error above this share of the result is about as large as the result."""


def provisional(violation: Violation, cause: Cause) -> tuple[str, str]:
    """The gate and kind that follow from the case alone."""
    if symptoms.family(violation) != WRONG_RESULT:
        return violation.gate, violation.kind
    # Ignoring a stride reads the gaps; the mistake is the stride. A wrapped offset is a stray read.
    if cause.primary in LAYOUT_ASPECTS and not (cause.primary == "far" and violation.site):
        return "LAY-01", cause.primary
    if violation.kind == "value" and not violation.backward and cause.primary == "subnormal":
        return "EXC-02", "value"
    return violation.gate, violation.kind


def with_gate(finding: Finding, analysis: FailureAnalysis, cause: Cause) -> Finding:
    """Returns the finding with this cause, the gate and kind that follow, and tried advice."""
    finding = _classified(finding, analysis, cause)
    hint, line = advice.hint(analysis, finding.kind), advice.declaration(analysis, finding)
    return replace(finding, cause=replace(finding.cause, hint=hint, declaration=line))


def may_change_gate(finding: Finding) -> bool:
    """Whether experiments could give it another gate than that of its violation."""
    has_layout = not LAYOUT_ASPECTS.isdisjoint(finding.cause.aspects)
    return finding.family == WRONG_RESULT and (finding.violation.kind == "value" or has_layout)


def attributed(finding: Finding, domain: Domain, executor: Executor, slight: bool) -> Finding:
    """`with_gate` for a finding that keeps its case. `slight` if tf32 would cover its error."""
    analysis = FailureAnalysis(domain, executor, finding.case, finding.violation)
    analysis.allow_for(finding.reproduced)
    analysis.attempt(finding.case, same_symptom=False)  # For the verdict that goes with it.
    analysis.shrinker().ablate()
    if slight:  # Lost precision has its gate whatever the shape, and another shape must compile.
        if rounds_operands(analysis):  # The caller's other cases, with tf32 allowed, try the rest.
            return as_rounded_operands(replace(finding, cause=analysis.outline()))
        rounded = _classified(finding, analysis, replace(analysis.outline(), slight=True))
        if rounded.kind in LOST_PRECISION:
            return rounded
    cause = analysis.cause(with_rule=False, with_shapes=_may_depend_on_shape(analysis.outline()))
    return _classified(finding, analysis, replace(cause, slight=cause.slight or slight))


def as_rounded_operands(finding: Finding) -> Finding:
    """The finding, put down to matrix operands that are rounded to a narrower format."""
    cause = replace(finding.cause, slight=True)
    return replace(finding, gate="PRC-02", kind="operands", cause=cause)


def _may_depend_on_shape(cause: Cause) -> bool:
    """Whether other shapes, each of which has to compile, could tell CMP-03 from CMP-01."""
    is_settled = cause.primary in ("config", "cuts", *LAYOUT_ASPECTS)
    return not (is_settled or {"values", "dtype"} & {*cause.aspects})


def _classified(finding: Finding, analysis: FailureAnalysis, cause: Cause) -> Finding:
    gate, kind = _gate_and_kind(analysis, cause)
    slight = cause.slight or kind in LOST_PRECISION  # However large beside a small result.
    return replace(finding, gate=gate, kind=kind, cause=replace(cause, slight=slight))


def _gate_and_kind(analysis: FailureAnalysis, cause: Cause) -> tuple[str, str]:
    """Runs a few more cases where the cause alone does not settle it."""
    gate, kind = provisional(analysis.violation, cause)
    if (gate, kind) != WRONG_VALUE:
        return gate, kind
    if _accumulates_in_float8(analysis):
        return "PRC-02", "float8"
    narrow = is_narrow(analysis.case.dtype)
    # Intermediates of 3 or 4 bits would explain nearly any error, a wrong scale too.
    half = narrow and not is_float8(analysis.case.dtype)
    if half and advice.is_covered(analysis, "accumulator"):
        return ("PRC-02", "accumulator") if _accumulates(analysis) else ("PRC-01", "rounding")
    if "dtype" in cause.aspects:
        return "PRC-01", "value"
    if cause.primary in ("plain", "values") and (cause.slight or cause.aspects):
        if _cancels(analysis):
            return "ORD-03", "value"
        if not narrow and rounds_operands(analysis) and advice.is_covered(analysis, "bfloat16"):
            return "PRC-02", "operands"
        if _only_when_many_add_up(analysis):
            return "ORD-01", "value"
    shaped = cause.by_shape and "values" not in cause.aspects
    return "CMP-03" if shaped or cause.primary in ("config", "cuts") else "CMP-01", "value"


def _accumulates_in_float8(analysis: FailureAnalysis) -> bool:
    """A tensor core's 14 bits explain it, and it is gone for whole numbers, which they hold."""
    case, arrays = analysis.case, analysis.domain.arrays
    names = [n for n, spec in arrays.items() if is_float8(spec.dtype or case.dtype)]
    if not names or analysis.fails(case, FLOAT8_ACCUMULATION):
        return False
    for name in names:
        if case.tensors[name] is not None:
            case = case.with_values(name, Values("integers", scale=0.5))
    verdict = analysis.run(case)
    return not verdict.violations and verdict.drift * 10 < analysis.verdict.drift


def _accumulates(analysis: FailureAnalysis) -> bool:
    """Rounding each intermediate to the dtype is too little to explain it, or it needs length."""
    domain = analysis.domain
    equal = _with_values(analysis, analysis.case, Values("constant", scale=0.3))
    longer = (equal.with_dims({n: dim.nearest(_LONGEST_PROBE)}) for n, dim in domain.dims.items())
    cases = [analysis.case, *(case for case in longer if fits(domain, case.dims))]
    if any(analysis.fails(case, "dtype") for case in cases):
        return True
    summed = not analysis.fails(analysis.case, "sums")
    least = {name: dim.low for name, dim in domain.dims.items()}
    if summed and any(
        max(domain.shape(n, least), default=0) >= LONG_REDUCTION for n in domain.arrays
    ):
        return True  # There is no short row to try.
    # A rounded intermediate shows in a short row too, given enough rows.
    roomy = {name: max(size, domain.nominal[name]) for name, size in analysis.case.dims.items()}
    for name in domain.free_dims:
        short = analysis.case.with_dims({**roomy, name: domain.dims[name].nearest(2)})
        draws = (replace(short, seed=seed) for seed in range(4))
        if analysis.case.dims[name] > 2 and summed and not any(map(analysis.fails, draws)):
            return True
    return False


def _cancels(analysis: FailureAnalysis) -> bool:
    """The error outgrows its budget as the values move away from zero, at the same spread."""
    if any(recipe.values.pattern == "cancel" for recipe in analysis.case.recipes().values()):
        return True

    def worst(values: Values) -> float:
        verdict = analysis.run(_with_values(analysis, analysis.case, values))
        return max(verdict.ratio, 1) if verdict.violations else 1

    far = max(worst(Values(shift=shift)) for shift in (300.0, 3000.0))
    return far > 5 * max(worst(Values(shift=3.0)), worst(Values(scale=3000.0)))


def rounds_operands(analysis: FailureAnalysis, factor: float = 30) -> bool:
    """It falls by `factor` once the inputs have so few bits that tf32 or bfloat16 holds them."""
    if analysis.fails(analysis.case, "bfloat16"):
        return False
    short = analysis.case
    for name, recipe in short.recipes().items():
        short = short.with_values(name, replace(recipe.values, bits=FLOATS["bfloat16"].bits))
    verdict = analysis.run(short)
    return verdict.outcome == "judged" and verdict.drift * factor < analysis.verdict.drift


def _only_when_many_add_up(analysis: FailureAnalysis) -> bool:
    """It needs a long dim, yet a lone element anywhere comes out nearly right: none is dropped."""
    case = analysis.case
    adds_many = "long sum" in analysis.verdict.exercised and has_long_axis(
        analysis.domain, case.dims
    )
    if not adds_many or analysis.verdict.drift > GROSS_DRIFT:
        return False

    def drift(value: float, at: int) -> float:
        lone = Values(scale=0.0, marks=(Mark(repr(value), ((at, 1),) * 8),))
        verdict = analysis.run(_with_values(analysis, case, lone))
        return verdict.drift if verdict.violations else 0

    if max(drift(1.0, at) for at in (0, -1, LONG_REDUCTION // 2)) > GROSS_DRIFT / 10:
        return False
    # Rounding is erratic, where a wrong factor or term gives much the same error every time.
    drifts = [drift(value, 0) for value in (1.0, 1.03, 1.07, 1.11, 1.13)]
    return max(drifts) >= 1.5 * min(drifts) and not (max(drifts) == 0 and drift(1.0, -1))


def _with_values(analysis: FailureAnalysis, case: Case, values: Values) -> Case:
    for name in case.recipes():
        if analysis.domain.array(name).numeric:
            case = case.with_values(name, values)
    return case
