"""Decides whether two wrong results are one bug. When in doubt they are: mending the first and
running again brings out the second, whereas a duplicate wastes the reader's time."""

from __future__ import annotations

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.cause import Cause
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES, WRONG_RESULT
from fuzzkern.model.symptoms import family
from fuzzkern.model.verdict import Violation
from fuzzkern.triage import facts

_FAR_WORSE = 30
SLIGHT_DRIFT = 0.03
"""Lost precision gives errors below this share of the result."""
_TILING = ("config", "cuts", "dtype", "scalar")
"""Aspects that can change how work is cut into tiles, and so the shapes at which a bug shows."""
_MAGNIFYING = {"dtype", "values", "scalar", "subnormal"}


def accounts_for(known: Finding, case: Case, violation: Violation, domain: Domain) -> bool:
    """Whether the known bug is certain to spoil this case, so that it can teach nothing new."""
    cause = known.cause
    if known.family != WRONG_RESULT or family(violation) != WRONG_RESULT:
        return False
    if not (cause.rule.holds(case.dims) if cause.rule else _is_in_rule(cause, case, domain)):
        return False
    return not (cause.slight and not cause.by_shape) and reaches(known, violation)


def _is_in_rule(cause: Cause, case: Case, domain: Domain) -> bool:
    """Whether an exact rule on the dims, and perhaps on scalars too, says that the case fails."""
    if not (cause.when and cause.when.is_exact):
        return False
    names = {name for clause in cause.when.clauses for name in clause.names}
    return not names.isdisjoint(domain.dims) and facts.explains(cause, case, domain) is True


def same_site(known: Finding, violation: Violation) -> bool:
    """Whether both stray in memory at one line of the kernel."""
    return bool(violation.site) and violation.site == known.violation.site


def is_echo(known: Finding, violation: Violation) -> bool:
    """Whether this is just the known bug's small error, which would mask a worse failure."""
    if not (known.cause.slight and known.cause.primary == "plain" and violation.kind == "value"):
        return False
    return reaches(known, violation) and not is_far_worse(violation, known.violation)


def might_account_for(
    known: Finding, aspects: tuple[str, ...], case: Case, violation: Violation
) -> bool:
    """Whether the case has what the known bug needs."""
    if known.family != family(violation) or not reaches(known, violation):
        return False
    if known.cause.rule and not known.cause.rule.holds(case.dims):
        return False
    if known.cause.slight and not known.cause.aspects and stands_out(violation, aspects, known):
        return False
    has = {*aspects, "plain"} | ({"values"} if {"nonfinite", "subnormal"} & {*aspects} else set())
    return {known.cause.primary, *known.cause.aspects} <= has


def stands_out(violation: Violation, aspects: tuple[str, ...], slight: Finding) -> bool:
    """Whether lost precision cannot explain the violation. That can overflow and underflow, but
    it cannot lose a NaN, stray in memory or wreck ordinary values."""
    if GATES[violation.gate].about_memory or (
        violation.kind == "swallowed" and "nonfinite" in aspects
    ):
        return True
    ordinary = not {"values", "nonfinite", "subnormal"} & {*aspects}
    return ordinary and (violation.kind != "value" or is_far_worse(violation, slight.violation))


def same_bug(known: Finding, cause: Cause, case: Case, violation: Violation) -> bool:
    """Whether a failure, with its needless aspects removed, is the known bug."""
    theirs = known.cause
    if known.violation.gate == violation.gate == "MEM-01" and known.family != family(violation):
        # One wrong offset often serves a load and a store, and several tensors.
        return theirs.primary == cause.primary == "far" or cause.has_rule_of(theirs)
    if known.family != family(violation):
        # Programs that write to the wrong place race when they collide, and are just wrong if not.
        is_race = "order" in (known.violation.kind, violation.kind)
        is_wrong = WRONG_RESULT in (known.family, family(violation))
        wrong, race = (theirs, cause) if known.family == WRONG_RESULT else (cause, theirs)
        is_within = wrong.has_races and not (race.when and race.when.is_exact)
        return is_race and is_wrong and (is_within or cause.has_rule_of(theirs))
    if known.family != WRONG_RESULT:
        return True
    if same_site(known, violation) or cause.has_rule_of(theirs):
        return True
    if known.violation.backward != violation.backward:
        return False
    primaries = {theirs.primary, cause.primary}
    if primaries == {"plain"}:
        return _same_plain_bug(known, cause, case, violation)
    if primaries == {"nonfinite"}:
        return {known.violation.kind, violation.kind} != {"swallowed", "spread"}
    if len(primaries) == 1:
        return True
    if "plain" not in primaries:
        if {*theirs.aspects} ^ {*cause.aspects} == {"values"}:
            return True  # Odd values have only brought out what the rest needs.
        # Lost precision shows in whichever dtype and on whichever values bring it out.
        return theirs.slight and cause.slight and primaries <= _MAGNIFYING
    plain, odd = (theirs, cause) if theirs.primary == "plain" else (cause, theirs)
    odd_violation, odd_case = (violation, case) if odd is cause else (known.violation, known.case)
    if odd.primary in _TILING and odd.by_shape and plain.by_shape and not odd.slight:
        if plain.rule is None:
            return True
        conditions = plain.rule.conditions.values()
        return len(conditions) > 1 or any(condition.modulus for condition in conditions)
    if odd.primary in ("values", "scalar", "subnormal", "nonfinite"):
        # Odd values may only have made the plain bug's error visible.
        if plain.slight:
            return odd.primary != "nonfinite" or odd_violation.kind != "swallowed"
        return plain.rule is not None and plain.rule.holds(odd_case.dims)
    return False


def _same_plain_bug(known: Finding, cause: Cause, case: Case, violation: Violation) -> bool:
    theirs = known.cause
    if not _in_memory(violation, known.violation) and not {*theirs.places} & {*cause.places}:
        return False
    if theirs.slight and not cause.slight and stands_out(violation, (), known):
        return not cause.by_shape or (theirs.by_shape and theirs.rule is None)
    if theirs.rule is None or cause.rule is None:
        return True
    # A rule is learned one dim at a time, so a bug in M * N has many, one for each corner.
    if len(theirs.rule.conditions.keys() & cause.rule.conditions.keys()) > 1:
        return True
    if _bands(theirs) & _bands(cause):  # As K = 257 to 259 and 513 to 515, for one wrong split.
        return True
    return theirs.rule.holds(case.dims) or cause.rule.holds(known.case.dims)


def _bands(cause: Cause) -> set[str]:
    """The dims that its rule bounds on both sides, if cases outside the rule may fail too."""
    if cause.when is None or cause.when.necessary:
        return set()
    above, below = (
        {name for clause in cause.when.clauses if clause.test == test for name in clause.names}
        for test in (">", "<=")
    )
    return above & below


def reaches(known: Finding, violation: Violation) -> bool:
    """A bug in the forward pass can spoil any gradient, but not the other way round."""
    if known.violation.backward != violation.backward:
        return violation.backward
    return violation.place in known.cause.places or _in_memory(violation, known.violation)


def _in_memory(*violations: Violation) -> bool:
    """MEM-01 names the tensor that was overrun, and not the result that suffered."""
    return any(violation.gate == "MEM-01" for violation in violations)


def is_far_worse(violation: Violation, other: Violation) -> bool:
    return violation.drift > max(_FAR_WORSE * other.drift, SLIGHT_DRIFT)
