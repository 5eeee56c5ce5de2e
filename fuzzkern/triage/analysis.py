"""The experiments on one failure: reproduce it, shrink it, and learn what it depends on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.fuzzer.sizes import fits, takes_much_memory
from fuzzkern.harness.domain import Domain
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case, Values
from fuzzkern.model.cause import Cause
from fuzzkern.model.executor import Effort, ExecRequest, Executor, When, verdict_of
from fuzzkern.model.finding import Finding
from fuzzkern.model.gates import GATES, STATEFUL, WRONG_RESULT
from fuzzkern.model.shapes import Dims
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage import identity
from fuzzkern.triage.facts import recipe_facts
from fuzzkern.triage.investigation import Investigation, investigate
from fuzzkern.triage.lines import without_masks
from fuzzkern.triage.probing import Prober
from fuzzkern.triage.races import keeping_line
from fuzzkern.triage.shape_rules import shape_rule

REPLAYS = 30
"""How often a failure that does not come back at once is tried."""
STEADY = 3
"""Failures in a row that confirm a finding."""
_COSTLY = 1e5
"""Estimated microseconds. One replay confirms a costlier case; its rate waits until it is small."""
_ENOUGH_FOR_A_RATE = 10
_CLEAR_PASS = 30
"""A pass counts as clear if its error is this many times smaller than the failure's. Otherwise
the bug may be there still, inside the wider budget of a longer sum."""
_ROUNDING_DRIFT = 1e-5
"""An error below this share of the result is taken for ordinary rounding."""
_CAPS = (9, 35, 70, 140, 270, 530, 1050, 4200)
_OTHER_SEEDS = (101, 102, 103)
_OTHER_SCALES = (2.0**-10, 2.0**-20, 2.0**7)
_SEEN_IN_REPEATS = ("MEM-01", "MEM-02", "OPS-01")
_VARIANT_ALLOWANCE, _LAUNCH_ALLOWANCE = 3e5, 1e4
"""Estimated microseconds. A launch that does not fit fails before it runs."""
_LARGE_SIZES_ALLOWANCE, _LEAST_LARGE_COST = 2e7, 2.5e5
"""Estimated microseconds: for all the large sizes that shrinking tries, and at least for each."""


def replays_needed(finding: Finding) -> int:
    """How often a finding's case has to pass before that means something."""
    by_chance = finding.flaky or finding.violation.kind == "repeat"
    return REPLAYS if by_chance and finding.gate != "RUN-02" else finding.reproduced[1]


def may_be_hidden(violation: Violation, verdict: Verdict) -> bool:
    """Whether the verdict has another violation because of which this one would go unreported."""
    if symptoms.hidden_by(violation, verdict):
        return True
    # The gates put a wrong value down to a race or a stray write that they see in the same call.
    has_cause = any(v.kind == "order" or v.gate == "MEM-01" for v in verdict.violations)
    return has_cause and symptoms.family(violation) == WRONG_RESULT


class FailureAnalysis:
    """Holds the simplest case so far that shows the failure."""

    def __init__(
        self,
        domain: Domain,
        executor: Executor,
        case: Case,
        violation: Violation,
        known: Sequence[Finding] = (),
    ) -> None:
        """Cases that a `known` finding accounts for are avoided, lest this bug turn into that."""
        self.domain, self.executor = domain, executor
        self.case, self.violation = case, violation
        self.verdict = Verdict("judged", (violation,))
        self.family = symptoms.family(violation)
        self.tries = 1
        """For a flaky failure: how often a case must pass to count as passing."""
        self.passed_alone = False
        """`reproduce` found nothing wrong in its first replay, which had the worker to itself."""
        self.is_cleared = False
        """`reproduce` found that the search's quicker judgement had blamed a right result."""
        self.probes = 0
        """Requests that went into learning the failure's predicate."""
        self.failing: list[Case] = []
        """Other small cases that showed the failure meanwhile."""
        self._known, self._spent_on_sizes = known, 0.0
        self._usual_drift = math.inf
        """What the first clear pass showed rounding to be."""

    def reproduce(self, digest: str = "") -> tuple[int, int]:
        """Returns (failed, runs) of replays in a fresh worker; `verdict` is the most telling one.

        `digest` is that of the results which the search blamed, if they should come again.
        """
        request = ExecRequest(self.case, arch=self._is_about_resources)
        steady, most = (1, 2) if self._is_slow else (STEADY, REPLAYS)
        failed = runs = 0
        while runs < (steady if failed == runs else _ENOUGH_FOR_A_RATE if failed > 1 else most):
            if runs == most:
                break
            fresh = runs == 0 or (self.family == STATEFUL and runs < STEADY)
            verdict = verdict_of(self.executor, replace(request, fresh_process=fresh))
            runs += 1
            if runs == 1:
                self.passed_alone = verdict.outcome == "judged" and not verdict.violations
            if found := symptoms.of_family(verdict, self.family):
                failed += 1
                self.violation, self.verdict = keeping_line(found, self.violation), verdict
                steady = 1 if max(verdict.cost, verdict.proof_cost / 10) > _COSTLY else steady
            elif not failed:
                self.verdict = verdict
                if verdict.violations:
                    break
                self.is_cleared = runs == 1 and self._is_false_alarm(digest)
                if self.is_cleared or (runs > 1 and verdict.outcome != "judged"):
                    break
                most = min(most, max(runs, STEADY)) if verdict.cost > 10 * _COSTLY else most
        self.allow_for((failed, runs))
        return failed, runs

    def _is_false_alarm(self, digest: str) -> bool:
        """Whether the full judgement has just accepted the very results that were blamed."""
        by_budget = (
            self.violation.kind == "value" or GATES[self.violation.gate].about_special_values
        )
        if not by_budget or self.verdict.outcome not in ("judged", "undecidable"):
            return False
        if digest:
            return digest == self.verdict.digest
        # Rounding does not come and go, so more replays would clear a value again.
        if (self.violation.ratio or math.inf) < 10:
            return True
        quick = ExecRequest(self.case, effort=Effort.SEARCH, repeats=When.NEVER)
        again = verdict_of(self.executor, quick).violations
        return any(violation.message == self.violation.message for violation in again)

    def allow_for(self, reproduced: tuple[int, int]) -> None:
        """Sets `tries` from how often the failure reproduced."""
        failed, runs = reproduced
        self.tries = 1 if failed == runs else min(math.ceil(3 * runs / max(failed, 1)), REPLAYS)

    def shrinker(self) -> Shrinker:
        by_luck = self.family == WRONG_RESULT or self.violation.gate == "PRP-01"
        return Shrinker(self.domain, self.case, self.attempt, by_luck)

    def attempt(self, case: Case, same_symptom: bool) -> bool:
        """Moves to `case` if it shows the failure."""
        is_resized = takes_much_memory(case, self.domain) and case.dims != self.case.dims
        if self._is_spoiled(case) or (is_resized and self._spent_on_sizes > _LARGE_SIZES_ALLOWANCE):
            return False
        for _ in range(self.tries):
            verdict = self.run(case)
            self._spent_on_sizes += max(verdict.cost, _LEAST_LARGE_COST) * is_resized
            found = symptoms.of_family(verdict, self.family)
            if found and self._is_same_failure(case, found, verdict, same_symptom):
                found = keeping_line(found, self.violation)
                self.case, self.violation, self.verdict = case, found, verdict
                return True
        return False

    def try_nominal_shape(self) -> None:
        """Moves to the nominal case, the plainest of all, if the failure shows there."""
        nominal = nominal_case(self.domain)
        for case in (nominal, replace(nominal, dtype=self.case.dtype)):
            if self.aspects() and self.attempt(case, same_symptom=False):
                return

    def try_smaller_shapes(self) -> bool:
        """Caps every dim, at sizes a little past ever more tiles, until the failure shows."""
        given, dims = self.case, self.domain.dims
        for cap in (size for size in _CAPS if 2 * size <= max(given.dims.values(), default=0)):
            capped = {name: dims[name].nearest(min(size, cap)) for name, size in given.dims.items()}
            if capped != given.dims and self.domain.admits(capped):
                if self.attempt(given.with_dims(capped), same_symptom=True):
                    return True
        return False

    def run(self, case: Case, precision: str | None = None) -> Verdict:
        """Returns a quick verdict on a variant of the case."""
        return verdict_of(self.executor, self._request(case, precision))

    def fails(self, case: Case, precision: str | None = None) -> bool:
        return symptoms.of_family(self.run(case, precision), self.family) is not None

    def aspects(self) -> tuple[str, ...]:
        present = tuple(aspects(self.case, self.domain))
        flushed = self.violation.kind == "flushed" and "subnormal" not in present
        return ("subnormal", *present) if flushed else present

    def outline(self) -> Cause:
        """The cause, as far as it is known without further experiments."""
        places = (v.place for v in self.verdict.violations if symptoms.family(v) == self.family)
        return Cause(self.aspects(), tuple(dict.fromkeys(places)))

    def cause(self, with_rule: bool = True, with_shapes: bool = True) -> Cause:
        """Call this once the case is minimal. Its predicate takes about a hundred small cases."""
        drifts = [self.verdict.drift]
        passing = self._passing_ordinary_shape(drifts) if with_shapes else None
        by_shape = passing is not None
        by_value = self.violation.kind == "value"
        lucky = by_value and not all(map(self._fails_with_seed, _OTHER_SEEDS))
        is_faint = by_value and (lucky or drifts[0] < identity.SLIGHT_DRIFT)
        is_rare = by_shape or len(drifts) == 1 or lucky
        if is_rare and is_faint and not self.aspects():
            # A larger shape may only be likelier to hold a value that fails.
            others = self.rescaled(passing) if passing else ()
            by_shape &= not (self._move_to_other_magnitudes() or any(map(self.fails, others)))
        cause = self.outline()
        wanted = with_rule and self.tries == 1 and not self._is_slow
        when, lines, samples, has_races = self._investigate() if wanted else Investigation()
        self.failing = [
            s.case for s in samples[1:] if s.fails and (not when or when.holds(s.facts))
        ]
        if self.violation.location:  # The access at fault is known, and others share its mask.
            lines = without_masks(lines)
        rule = None
        if not (cause.aspects or lucky or self.family == STATEFUL):
            rule = shape_rule(when, self.domain, recipe_facts(self.case, self.domain))
            drifts += [s.drift for s in samples if s.fails and s.case.dtype == self.case.dtype]
            if when and when.is_exact:  # The ordinary shapes may all fail, as L > W - 1 does.
                by_shape |= any(c.names & self.domain.dims.keys() for c in when.clauses)
        upper_quartile = sorted(drifts)[len(drifts) * 3 // 4]
        slight = by_value and (lucky or upper_quartile < identity.SLIGHT_DRIFT)
        has_races &= self.family == WRONG_RESULT
        cause = replace(cause, when=when, lines=lines, has_races=has_races)
        return replace(cause, rule=rule, by_shape=by_shape, slight=slight)

    def rescaled(self, case: Case) -> Iterator[Case]:
        """The case with all its float inputs much smaller, and much larger."""
        names = [name for name in case.recipes() if self.domain.array(name).floating]
        for scale in _OTHER_SCALES if names else ():
            scaled = case
            for name in names:
                scaled = scaled.with_values(name, Values(scale=scale))
            yield scaled

    def _move_to_other_magnitudes(self) -> bool:
        """A tiny shape can give small values by chance. If those are what the failure needs, it
        shows at the nominal shape too, and the case is given them."""
        smallest = self.case, self.violation, self.verdict
        for case in self.rescaled(self.case.with_dims(self.domain.nominal)):
            if self.attempt(case, same_symptom=True):
                self.shrinker().ablate()
                small = self.case.with_dims(smallest[0].dims)
                if self.aspects() and self.attempt(small, same_symptom=True):
                    return True
                self.case, self.violation, self.verdict = smallest
        return False

    def _passing_ordinary_shape(self, drifts: list[float]) -> Case | None:
        shapes = {tuple(dims.items()): dims for dims in self._ordinary_shapes()}.values()
        cases = map(self.case.with_dims, shapes)
        return next((case for case in cases if self._fails_at(case, drifts) is False), None)

    def _investigate(self) -> Investigation:
        before, cost = self.executor.count, self.verdict.cost
        prober = Prober(self.domain, self.executor, self._request, self._outcome, cost)
        try:
            return investigate(self.domain, self.case, self.verdict, prober)
        finally:
            self.probes += self.executor.count - before

    def _outcome(self, case: Case, verdict: Verdict) -> bool | None:
        """True for this failure and False for a pass. None if another bug may be in the way."""
        if self._is_spoiled(case):
            return None
        found = symptoms.of_family(verdict, self.family)
        if found and self._is_same_failure(case, found, verdict, same_symptom=False):
            return True
        return (
            None if may_be_hidden(self.violation, verdict) or verdict.outcome != "judged" else False
        )

    def _request(self, case: Case, precision: str | None = None) -> ExecRequest:
        stateful = self.family == STATEFUL
        # A wrong result is repeated whenever it is wrong; nothing else needs a repeat to show.
        repeat = stateful or self.violation.gate in _SEEN_IN_REPEATS or self.tries > 1
        return ExecRequest(
            case,
            effort=Effort.SEARCH,
            repeats=When.ALWAYS if repeat else When.NEVER,
            precision=precision,
            cost_limit=self._cost_limit(case),
            fresh_process=stateful,
            arch=self._is_about_resources,
        )

    def _cost_limit(self, case: Case) -> float:
        """A variant that runs far longer than the failing case has got past the failure."""
        larger = any(size > self.case.dims[name] for name, size in case.dims.items())
        if not (self.verdict.cost or larger):
            return math.inf  # A worker that died has told no cost.
        spare = _LAUNCH_ALLOWANCE if self._is_about_resources else _VARIANT_ALLOWANCE
        return spare + 4 * self.verdict.cost

    @property
    def _is_about_resources(self) -> bool:
        return self.violation.gate == "RES-02"

    @property
    def _is_slow(self) -> bool:
        """Whether each failing case costs a timeout, a new CUDA context or gigabytes."""
        gate, kind = self.violation.gate, self.violation.kind
        return kind == "hang" or (gate == "RUN-01" and kind in ("device", "memory"))

    def _fails_with_seed(self, seed: int) -> bool:
        """A known bug's small error, which every seed shows, does not count."""
        found = symptoms.of_family(self.run(replace(self.case, seed=seed)), self.family)
        return found is not None and not self._is_echo(found)

    def _is_spoiled(self, case: Case) -> bool:
        """Whether a known bug is certain to make it fail."""
        return any(identity.accounts_for(k, case, self.violation, self.domain) for k in self._known)

    def _is_echo(self, found: Violation) -> bool:
        return any(identity.is_echo(known, found) for known in self._known)

    def _fails_at(self, case: Case, drifts: list[float]) -> bool | None:
        if not fits(self.domain, case.dims, case.scalars):
            return None
        if self._is_spoiled(case):
            return None
        verdict = self.run(case)
        found = symptoms.of_family(verdict, self.family)
        if found and self._is_same_failure(case, found, verdict, same_symptom=False):
            drifts.append(verdict.drift)
            return True
        if verdict.outcome != "judged" or any(
            GATES[v.gate].aborts_call for v in verdict.violations
        ):
            return None
        by_value = self.violation.kind == "value"
        if by_value and verdict.drift > min(drifts[0] / _CLEAR_PASS, self._usual_drift):
            return None
        self._usual_drift = min(self._usual_drift, max(10 * verdict.drift, _ROUNDING_DRIFT))
        return False

    def _ordinary_shapes(self) -> list[Dims]:
        """The nominal shape, and other round ones: 64 is no multiple of a tile of 1,024."""
        nominal, dims = self.domain.nominal, self.domain.dims
        if self._is_slow:
            return [nominal]
        larger = (
            {**nominal, name: size}
            for name in self.domain.free_dims
            for size in (256, 4096)
            if size in dims[name] and size > nominal[name]
        )
        small = {name: min(size, dims[name].nearest(8)) for name, size in nominal.items()}
        return [nominal, small, *(each for each in larger if self.domain.elements(each) <= 2**19)]

    def _is_same_failure(
        self, case: Case, found: Violation, verdict: Verdict, same_symptom: bool
    ) -> bool:
        if (found.backward and not self.violation.backward) or self._is_echo(found):
            return False
        if self.family != WRONG_RESULT:
            # Within these families a symptom only ever gives way to a stronger one.
            return found.gate <= self.violation.gate
        return not same_symptom or any(
            symptoms.same_symptom(other, self.violation) for other in verdict.violations
        )
