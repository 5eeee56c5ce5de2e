"""The experiments on one failure: reproduce it, shrink it, and learn what it depends on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.shrink import Shrinker
from fuzzkern.fuzzer.sizes import fits
from fuzzkern.harness.domain import Dims, Domain
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.executor import Executor
from fuzzkern.model.finding import Cause, Finding
from fuzzkern.model.rules import learn_rule
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.triage import identity

REPLAYS = 30
"""How often a failure that does not come back at once is tried."""
_STEADY = 3
_COSTLY = 1e5
"""Estimated microseconds. One replay confirms a costlier case; its rate waits until it is small."""
_ENOUGH_FOR_A_RATE = 10
_CLEAR_PASS = 30
"""A pass counts as clear if its error is this many times smaller than the failure's. Otherwise
the bug may be there still, inside the wider budget of a longer sum."""
_ROUNDING = 1e-5
_SLIGHT = 0.03
_CAPS = (9, 35, 70, 140, 270, 530, 1050, 4200)
_OTHER_SEEDS = (101, 102, 103)
_PROBE_ALLOWANCE, _LAUNCH_ALLOWANCE = 3e5, 1e4
"""Estimated microseconds. A launch that does not fit fails before it runs."""


def replays_needed(finding: Finding) -> int:
    """How often a finding's case has to pass before that means something."""
    by_chance = finding.flaky or finding.violation.kind == "repeat"
    return REPLAYS if by_chance and finding.gate != "RUN-02" else finding.reproduced[1]


def replay(finding: Finding, prober: Executor) -> tuple[Violation | None, Verdict]:
    """Looks for a stored finding's own violation, in a fresh worker."""
    prober.refresh()
    for _ in range(replays_needed(finding)):
        verdict = prober.probe(finding.case, final=True, arch=finding.gate == "RES-02")
        if found := symptoms.recurs(finding.violation, verdict):
            break
    return found, verdict


class FailureAnalysis:
    """Holds the simplest case so far that shows the failure."""

    def __init__(
        self,
        domain: Domain,
        prober: Executor,
        case: Case,
        violation: Violation,
        known: Sequence[Finding] = (),
    ) -> None:
        """Cases that a `known` finding accounts for are avoided, lest this bug turn into that."""
        self.domain, self.prober = domain, prober
        self.case, self.violation = case, violation
        self.verdict = Verdict("judged", (violation,))
        self.family = symptoms.family(violation)
        self.tries = 1
        """For a flaky failure: how often a case must pass to count as passing."""
        self.passed_alone = False
        """`reproduce` found nothing wrong in its first replay, which had the worker to itself."""
        self.is_cleared = False
        """`reproduce` found that the search's quicker judgement had blamed a right result."""
        self._known = known
        self._usual_drift = math.inf
        """What the first clear pass showed rounding to be."""

    def reproduce(self, digest: str = "") -> tuple[int, int]:
        """k of n replays in a fresh worker. `verdict` is left as the most telling replay's.

        `digest` is that of the results which the search blamed, if they should come again.
        """
        self.prober.refresh()
        steady, most = (1, 2) if self._is_slow else (_STEADY, REPLAYS)
        failed = runs = 0
        while runs < (steady if failed == runs else _ENOUGH_FOR_A_RATE if failed > 1 else most):
            if runs == most:
                break
            if self.family == symptoms.STATEFUL and runs < _STEADY:
                self.prober.refresh()
            verdict = self.prober.probe(self.case, final=True, arch=self._is_about_resources)
            runs += 1
            if runs == 1:
                self.passed_alone = verdict.outcome == "judged" and not verdict.violations
            if found := symptoms.of_family(verdict, self.family):
                failed += 1
                self.violation, self.verdict = found, verdict
                steady = 1 if max(verdict.cost, verdict.proof_cost / 10) > _COSTLY else steady
            elif not failed:
                self.verdict = verdict
                if verdict.violations:
                    break
                self.is_cleared = runs == 1 and self._is_a_short_cuts_doing(digest)
                if self.is_cleared or (runs > 1 and verdict.outcome != "judged"):
                    break
                most = min(most, max(runs, _STEADY)) if verdict.cost > 10 * _COSTLY else most
        self.allow_for((failed, runs))
        return failed, runs

    def _is_a_short_cuts_doing(self, digest: str) -> bool:
        """Whether the full judgement has just accepted the very results that were blamed."""
        by_budget = self.violation.kind == "value" or self.violation.gate.startswith("EXC")
        if not by_budget or self.verdict.outcome not in ("judged", "undecidable"):
            return False
        if digest:
            return digest == self.verdict.digest
        # Rounding does not come and go, so more replays would clear a value again.
        if (self.violation.ratio or math.inf) < 10:
            return True
        quick = self.prober.probe(self.case, repeat=False)
        return any(own.message == self.violation.message for own in quick.violations)

    def allow_for(self, reproduced: tuple[int, int]) -> None:
        failed, runs = reproduced
        self.tries = 1 if failed == runs else min(math.ceil(3 * runs / max(failed, 1)), REPLAYS)

    def shrinker(self) -> Shrinker:
        by_luck = self.family == symptoms.WRONG_RESULT
        return Shrinker(self.domain, self.case, self.attempt, by_luck)

    def attempt(self, case: Case, same_symptom: bool) -> bool:
        """Moves to `case` if it shows the failure."""
        if any(identity.accounts_for(known, case, self.violation) for known in self._known):
            return False
        for _ in range(self.tries):
            verdict = self.run(case)
            found = symptoms.of_family(verdict, self.family)
            if found and self._is_same_failure(case, found, verdict, same_symptom):
                self.case, self.violation, self.verdict = case, found, verdict
                return True
        return False

    def try_nominal_shape(self) -> None:
        """The plainest failure of all, if the bug shows there."""
        nominal = nominal_case(self.domain)
        for case in (nominal, replace(nominal, dtype=self.case.dtype)):
            if self.aspects() and self.attempt(case, same_symptom=False):
                return

    def try_smaller_shapes(self) -> bool:
        """Caps every dim, at sizes a little past ever more tiles, until the failure shows."""
        given, dims = self.case, self.domain.dims
        for cap in (own for own in _CAPS if 2 * own <= max(given.dims.values(), default=0)):
            capped = {name: dims[name].nearest(min(size, cap)) for name, size in given.dims.items()}
            if capped != given.dims and self.domain.admits(capped):
                if self.attempt(given.with_dims(capped), same_symptom=True):
                    return True
        return False

    def run(self, case: Case, precision: str | None = None) -> Verdict:
        if self.family == symptoms.STATEFUL:
            self.prober.refresh()
        # A wrong result is repeated whenever it is wrong; nothing else needs a repeat to show.
        repeat = self.family == symptoms.STATEFUL or self.violation.gate in ("MEM-01", "MEM-02")
        return self.prober.probe(
            case,
            repeat=repeat or self.tries > 1,
            precision=precision,
            allowance=self._allow(case),
            arch=self._is_about_resources,
        )

    def fails(self, case: Case, precision: str | None = None) -> bool:
        return symptoms.of_family(self.run(case, precision), self.family) is not None

    def aspects(self) -> tuple[str, ...]:
        own = tuple(aspects(self.case, self.domain))
        flushed = self.violation.kind == "flushed" and "subnormal" not in own
        return ("subnormal", *own) if flushed else own

    def outline(self) -> Cause:
        """The cause, as far as it is known without further experiments."""
        places = (v.place for v in self.verdict.violations if symptoms.family(v) == self.family)
        return Cause(self.aspects(), tuple(dict.fromkeys(places)))

    def cause(self, with_rule: bool = True) -> Cause:
        """Call this once the case is minimal. A rule for its sizes takes dozens of cases."""
        cause, drifts = self.outline(), [self.verdict.drift]
        answers: dict[str, bool | None] = {}

        def fails_at(dims: Dims) -> bool | None:
            case = self.case.with_dims(dims)
            if (key := case.dumps()) not in answers:
                answers[key] = self._fails_at(case, drifts)
            return answers[key]

        by_shape = any(fails_at(dims) is False for dims in self._ordinary_shapes())
        # Probing many sizes is for plain failures: marks and cuts do not follow a changing size.
        wanted = not (cause.aspects or self._is_slow or self.family == symptoms.STATEFUL)
        by_value = self.violation.kind == "value"
        lucky = by_value and not all(map(self._fails_with_seed, _OTHER_SEEDS))
        wanted &= with_rule and self.tries == 1 and not lucky
        rule = learn_rule(self.domain, self.case.dims, fails_at) if wanted else None
        slight = by_value and (lucky or sorted(drifts)[len(drifts) * 3 // 4] < _SLIGHT)
        return replace(cause, rule=rule, by_shape=by_shape, slight=slight)

    def _allow(self, case: Case) -> float | None:
        """A probe that runs far longer than the failing case has got past the failure."""
        larger = any(size > self.case.dims[name] for name, size in case.dims.items())
        if not (self.verdict.cost or larger):
            return None  # A worker that died has told no cost.
        spare = _LAUNCH_ALLOWANCE if self._is_about_resources else _PROBE_ALLOWANCE
        return spare + 4 * self.verdict.cost

    @property
    def _is_about_resources(self) -> bool:
        return self.violation.gate == "RES-02"

    @property
    def _is_slow(self) -> bool:
        """Whether each failing case costs a timeout, a new CUDA context or gigabytes."""
        gate, kind = self.violation.gate, self.violation.kind
        return gate == "RUN-02" or (gate == "RUN-01" and kind in ("device", "memory"))

    def _fails_with_seed(self, seed: int) -> bool:
        """A known bug's small error, which every seed shows, does not count."""
        found = symptoms.of_family(self.run(replace(self.case, seed=seed)), self.family)
        return found is not None and not any(identity.is_echo(own, found) for own in self._known)

    def _fails_at(self, case: Case, drifts: list[float]) -> bool | None:
        if not fits(self.domain, case.dims):
            return None
        if any(identity.accounts_for(known, case, self.violation) for known in self._known):
            return None
        verdict = self.run(case)
        found = symptoms.of_family(verdict, self.family)
        if found and self._is_same_failure(case, found, verdict, same_symptom=False):
            drifts.append(verdict.drift)
            return True
        if verdict.outcome != "judged" or any(v.gate.startswith("RUN") for v in verdict.violations):
            return None
        by_value = self.violation.kind == "value"
        if by_value and verdict.drift > min(drifts[0] / _CLEAR_PASS, self._usual_drift):
            return None
        self._usual_drift = min(self._usual_drift, max(10 * verdict.drift, _ROUNDING))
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
        return [nominal, small, *(own for own in larger if self.domain.elements(own) <= 2**19)]

    def _is_same_failure(
        self, case: Case, found: Violation, verdict: Verdict, same_symptom: bool
    ) -> bool:
        if found.backward and not self.violation.backward:
            return False
        if any(identity.is_echo(known, found) for known in self._known):
            return False
        if self.family != symptoms.WRONG_RESULT:
            # Within these families a symptom only ever gives way to a stronger one.
            return found.gate <= self.violation.gate
        return not same_symptom or any(
            symptoms.same_symptom(own, self.violation) for own in verdict.violations
        )
