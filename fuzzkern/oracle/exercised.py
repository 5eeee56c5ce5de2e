"""Which gates a passing case is evidence for. Without such a case, a gate is "not tested"."""

from __future__ import annotations

from fuzzkern.fuzzer.aspects import LAYOUT_ASPECTS, aspects
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.declarations import TensorInput
from fuzzkern.model.case import Case
from fuzzkern.model.dtypes import FLOATS, is_narrow
from fuzzkern.model.verdict import Verdict
from fuzzkern.triage.attribution import LONG_REDUCTION, has_long_axis


def tally(case: Case, domain: Domain, verdict: Verdict) -> list[str]:
    """The counters that a finished case adds one to."""
    waived = ["waived"] if verdict.waived else []
    return ["cases", verdict.outcome, *waived, *_exercised_gates(case, domain, verdict)]


def _exercised_gates(case: Case, domain: Domain, verdict: Verdict) -> list[str]:
    if verdict.outcome != "judged" or any(v.gate.startswith("RUN") for v in verdict.violations):
        return []
    own, did = aspects(case, domain), verdict.exercised
    # A wrong value may belong to any value gate, so it is evidence for none of them.
    right = "values" in did and all(v.gate == "MEM-03" for v in verdict.violations)
    inputs = [r.values for name, r in case.recipes().items() if name in case.tensors]
    evidence = {
        "CMP-01": right,
        "CMP-02": right and "gradients" in did,
        "CMP-03": right and case.dims != domain.nominal,
        "ORD-01": right and "long sum" in did and has_long_axis(domain, case.dims),
        "ORD-02": "repeats" in did,
        "ORD-03": right and any(v.pattern == "cancel" or v.shift for v in inputs),
        "PRC-01": right,
        "PRC-02": right and (is_narrow(case.dtype) or any(v.pattern == "onehot" for v in inputs)),
        "EXC-01": right and ("nonfinite" in own or not _admits(domain, float("inf"), float("nan"))),
        "EXC-02": right and "subnormal" in own and _admits_subnormals(domain),
        "RES-01": True,
        "RES-02": "launches" in did,
        "LAY-01": right and not LAYOUT_ASPECTS.isdisjoint(own),
        "MEM-01": True,
        "MEM-02": "repeats" in did,
        "MEM-03": True,
        "RUN-01": True,
        "RUN-02": True,
    }
    return [gate for gate, shown in evidence.items() if shown]


def inapplicable_gates(domain: Domain) -> dict[str, str]:
    """Gates that no case of this target could exercise, with the reason."""
    largest = {name: dim.high for name, dim in domain.dims.items()}
    short = not has_long_axis(domain, largest)
    reasons = {
        "CMP-02": not domain.grad and "no gradients are declared",
        "CMP-03": not domain.free_dims and "only one shape is declared",
        "ORD-01": short and f"no axis reaches {LONG_REDUCTION} elements",
        "EXC-02": not _admits_subnormals(domain) and "no input may be subnormal",
    }
    return {gate: reason for gate, reason in reasons.items() if reason}


def _admits_subnormals(domain: Domain) -> bool:
    return _admits(domain, 2.0**-130, -(2.0**-130))


def _admits(domain: Domain, *values: float) -> bool:
    specs = (spec for spec in domain.arrays.values() if isinstance(spec, TensorInput))
    return any(s.admits(v) for s in specs if (s.dtype or "float32") in FLOATS for v in values)
