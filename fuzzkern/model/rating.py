"""The table of severities, as one pure function of a violation and of the case that shows it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from fuzzkern.model.gates import GATES
from fuzzkern.model.harm import Harm
from fuzzkern.model.severity import Severity
from fuzzkern.model.verdict import Violation

VISIBLE = 2.0**-10
"""An error shows at a tensor's scale from this share of its largest element: a usual tolerance."""
_VISIBLE_ROUNDOFFS, _ALWAYS_VISIBLE = 4, 2.0**-6
"""In a narrow format it takes more than a few roundings, but never more than this share."""
_GROSS, _GROSS_ROUNDOFFS, _ALWAYS_GROSS = 2.0**-7, 32, 2.0**-3
"""Likewise, the share past which an error is a wrong result, and not lost precision."""
_NO_PRECISION_EXPLAINS = 0.5


class Reason(Enum):
    """A row of the table: a severity, and the grounds for it in words."""

    CRASH = Severity.CRITICAL, "the call does not finish"
    MEMORY = Severity.CRITICAL, "it uses memory that is not its own, or was never written"
    RACE = Severity.CRITICAL, "the result depends on more than the inputs"
    WRONG = Severity.CRITICAL, "the result is wrong on ordinary values"
    WRONG_IF_UNUSUAL = Severity.MAJOR, "the result is wrong on inputs that real workloads produce"
    NOT_FINITE = Severity.MAJOR, "NaN or Inf appears where the reference's results are finite"
    MASK = Severity.MAJOR, "a mask of -inf spoils results that the reference keeps finite"
    NAN_LOST = Severity.MAJOR, "no output shows a trace of a NaN input"
    IMPRECISE = Severity.MAJOR, "a small error shows at the tensor's scale"
    SIDE_EFFECT = Severity.MAJOR, "the values are right, but callers or compilers are misled"
    REPEAT = Severity.MINOR, "repeats differ too little to matter, as with atomics"
    SUBNORMAL = Severity.MINOR, "only subnormals are affected"
    EXTREME = Severity.MINOR, "it needs inputs near an end of float32's range"
    NOT_FINITE_ANYWAY = Severity.MINOR, "the inputs or the reference hold NaN or Inf anyway"
    REFUSAL = Severity.MINOR, "the launcher's own check refuses the call"
    SLIGHT = Severity.MINOR, "the error does not show at the tensor's scale"

    def __init__(self, severity: Severity, grounds: str) -> None:
        self.severity, self.grounds = severity, grounds


class Circumstances(NamedTuple):
    """What is known of a case, apart from the call's own measurements. The defaults are worst."""

    odd_values: bool = False
    """Its recipe asks for other than ordinary values. What a harness builds unasked is ordinary."""
    odd_layout: bool = False
    is_far: bool = False
    nonfinite: bool = False
    """Its recipe asks for NaN or Inf."""
    is_mask: bool = True
    """The reference takes its Inf as a mask, and not just by the luck of the other values."""
    declares_mask: bool = False
    usual_scale: float = 0.0
    """The result's scale for random inputs of the same size, which cancel no more than usual."""
    lost_precision: bool = False
    """A narrower format has been shown to explain the error."""
    needs_shape: bool = False
    """The error is gone at an ordinary shape, and neither a format nor a long sum explains it."""


_BY_KIND = {
    ("ORD-02", "alias"): Reason.SIDE_EFFECT,
    ("PRC-01", "dtype"): Reason.SIDE_EFFECT,
    ("MEM-03", "upstream"): Reason.SIDE_EFFECT,
    ("RUN-01", "promise"): Reason.SIDE_EFFECT,
    ("RUN-01", "assert"): Reason.SIDE_EFFECT,
    ("EXC-02", "flushed"): Reason.SUBNORMAL,
    ("EXC-01", "class"): Reason.NOT_FINITE_ANYWAY,
}
"""Kinds that the gates give only once they have measured all that the table asks."""


def rate(violation: Violation, case: Circumstances) -> Reason:
    """Returns the row for one failing case. A finding takes the worst row of all its cases."""
    gate, kind, harm = violation.gate, violation.kind, violation.harm
    if reason := _BY_KIND.get((gate, kind)):
        return reason
    if gate == "OPS-01":
        return Reason.SIDE_EFFECT
    if GATES[gate].aborts_call or gate == "RES-02":
        return Reason.REFUSAL if harm and harm.is_refusal else Reason.CRASH
    if GATES[gate].about_memory:
        # A kernel that ignores a stride reads the gaps. Its harm is a wrong result for a slice.
        ignores_stride = kind == "read" and case.odd_layout and not case.is_far
        return Reason.WRONG_IF_UNUSUAL if ignores_stride else Reason.MEMORY
    if harm is None:
        return Reason.RACE if gate == "ORD-02" else _wrong(case)
    if gate == "ORD-02":
        return _repeat(harm, case) if kind in ("repeat", "order") else Reason.RACE
    if kind == "swallowed":
        return _swallowed(harm, case)
    if kind in ("count", "shape", "missing", "type", "device"):
        return _wrong(case)
    if case.odd_values and harm.is_extreme:
        return Reason.EXTREME
    if kind in ("minted", "spread"):
        return _not_finite(harm, case)
    if case.nonfinite and harm.inputs and not _is_masked(harm, case):
        return Reason.NOT_FINITE_ANYWAY
    return _wrong_value(harm, case) if kind == "value" else _wrong(case)


def share(harm: Harm, case: Circumstances) -> float:
    """The error, as a share of the result's scale."""
    scale = max(harm.scale, case.usual_scale)
    return harm.error / scale if scale else float(harm.error > 0)


def gross_share(roundoff: float) -> float:
    """The share of a result's scale past which rounding to that format explains no error."""
    return min(max(_GROSS, _GROSS_ROUNDOFFS * roundoff), _ALWAYS_GROSS)


def _shows(harm: Harm, case: Circumstances) -> bool:
    if not harm.roundoff:  # An index or a count has no scale: any error is a wrong answer.
        return harm.error > 0
    least = min(max(VISIBLE, _VISIBLE_ROUNDOFFS * harm.roundoff), _ALWAYS_VISIBLE)
    return share(harm, case) >= least


def _is_gross(harm: Harm, case: Circumstances) -> bool:
    least = _NO_PRECISION_EXPLAINS if case.lost_precision else gross_share(harm.roundoff)
    return not harm.roundoff or case.needs_shape or share(harm, case) >= least


def _wrong(case: Circumstances) -> Reason:
    return Reason.WRONG_IF_UNUSUAL if case.odd_values or case.odd_layout else Reason.WRONG


def _wrong_value(harm: Harm, case: Circumstances) -> Reason:
    if not _shows(harm, case):
        return Reason.SLIGHT
    return _wrong(case) if _is_gross(harm, case) else Reason.IMPRECISE


def _repeat(harm: Harm, case: Circumstances) -> Reason:
    # With no budget, a sum that cancels cannot be told from a race.
    is_excused = case.odd_values and (harm.is_extreme or not harm.has_budget)
    if is_excused or not _shows(harm, case):
        return Reason.REPEAT
    return Reason.RACE if _is_gross(harm, case) else Reason.IMPRECISE


def _swallowed(harm: Harm, case: Circumstances) -> Reason:
    if harm.inputs == "nan" and not harm.kernel:
        return Reason.NAN_LOST
    if harm.unmasks and harm.reference == "-inf":
        if not case.odd_values:
            return _wrong(case)
        if harm.inputs == "-inf" and _is_masked(harm, case):
            return Reason.MASK
    return Reason.NOT_FINITE_ANYWAY


def _not_finite(harm: Harm, case: Circumstances) -> Reason:
    if case.nonfinite and harm.inputs in ("-inf", "inf"):
        if not _is_masked(harm, case):
            return Reason.NOT_FINITE_ANYWAY
        return Reason.MASK if harm.inputs == "-inf" else Reason.NOT_FINITE
    if harm.reference not in ("", "-inf"):
        return Reason.NOT_FINITE_ANYWAY
    return Reason.NOT_FINITE if case.odd_values or case.odd_layout else Reason.WRONG


def _is_masked(harm: Harm, case: Circumstances) -> bool:
    """Whether the inputs' Inf is one for which the reference has a proper answer."""
    if harm.inputs == "nan" or harm.reference == "nan":
        return False
    if harm.inputs == "-inf" and case.declares_mask:
        return True
    return case.is_mask and harm.reference in ("", "-inf" if harm.inputs == "-inf" else "")
