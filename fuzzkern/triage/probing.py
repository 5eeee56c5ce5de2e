"""Runs the cases from which a cause is learned, within an allowance of work and of compiling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from fuzzkern.harness.domain import Domain
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, ExecResult, Executor
from fuzzkern.model.predicate import Facts
from fuzzkern.model.verdict import Verdict
from fuzzkern.triage.facts import recipe_facts
from fuzzkern.triage.learning import Spent
from fuzzkern.triage.trial import Sample

_ALLOWANCE = 8e6
"""Estimated microseconds for all probes. It is counted and not timed, so that a seed repeats."""
_LEAST_COST = 2.5e4
"""What a probe is charged at least, which limits their number."""
_INVALID_COST, _DEATH_COST = 5e3, 1e5
_LONGEST = 2e5
"""A probe may cost this much more than twice the failing case."""
_COMPILE_SECONDS = 5.0
"""Once another compilation would pass this, only cases whose kernels are in the cache are run."""
_SECONDS_A_KERNEL = 1.0


class Prober:
    def __init__(
        self,
        domain: Domain,
        executor: Executor,
        request: Callable[[Case], ExecRequest],
        outcome: Callable[[Case, Verdict], bool | None],
        usual_cost: float,
    ) -> None:
        """`outcome` is True for the failure, False for a pass, and None for anything else."""
        self._domain, self._executor = domain, executor
        self._request, self._outcome = request, outcome
        self._limit = _LONGEST + 2 * usual_cost
        self._usual_cost, self._spent, self._compiling = usual_cost, 0.0, 0.0
        self._kernels = 1
        """The most that one case has launched."""
        self.raced: list[Facts] = []
        """The facts of each case whose result depended on the order of its programs."""

    def __call__(self, case: Case) -> Sample | None:
        """Raises Spent, and runs nothing, once the allowance is used up."""
        if self._spent > _ALLOWANCE:
            raise Spent
        return self.sample(case)

    def sample(self, case: Case, branches: bool = False) -> Sample | None:
        if not self._domain.admits(case.dims, case.scalars):
            return None
        usual = self._request(case)
        limit = min(usual.cost_limit, self._limit)
        request = replace(usual, facts=True, branches=branches, cost_limit=limit)
        result = self._run(replace(request, fresh_process=False))
        verdict = result.verdict
        if verdict.violations and not verdict.cost:  # Its worker died, and another has to start.
            self._spent += _DEATH_COST
        elif result.needs_compile:  # Its reference has run.
            self._spent += max(self._usual_cost, _LEAST_COST)
        else:
            least = _INVALID_COST if verdict.outcome == "invalid" else _LEAST_COST
            self._spent += max(verdict.cost + verdict.proof_cost, least)
        facts = recipe_facts(case, self._domain) | dict(result.facts) | dict(case.dims)
        if any(violation.kind == "order" for violation in verdict.violations):
            self.raced.append(facts)
        if (fails := self._outcome(case, verdict)) is None:
            return None
        return Sample(case, fails, facts, result.lines, verdict.drift)

    def _run(self, request: ExecRequest) -> ExecResult:
        (result,) = self._executor.run([replace(request, may_compile=False)])
        self._kernels = max(self._kernels, len({launch.kernel.name for launch in result.launches}))
        expected = self._compiling + self._kernels * _SECONDS_A_KERNEL
        if result.needs_compile and expected < _COMPILE_SECONDS:
            start = monotonic()
            (result,) = self._executor.run([request])
            self._compiling += monotonic() - start
        return result
