"""In a worker: fuzzes one mutant, until a case fails that the unchanged kernels pass."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from fuzzkern.backends.triton import cache, planting
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.executors.large_cases import grown_far
from fuzzkern.harness.target import Target
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Phase
from fuzzkern.model.executor import Effort, ExecRequest, ExecResult, When, verdict_of
from fuzzkern.model.kernel_source import Edit, KernelSource
from fuzzkern.model.symptoms import family, hides_results
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.oracle import outputs
from fuzzkern.strength.results import Budget, Outcome, Trial
from fuzzkern.strength.search import Sample, Search
from fuzzkern.workers.shared_status import SharedStatus

_DRAWS_FOR_A_KNOWN_CASE = {"cpu": 1, "cuda": 4}
"""On a GPU most drawn cases are dropped at once, since they would need another build."""
_GROSS = 2.0**-3
"""An error of this share of a result's scale needs no second look."""
_MOST_REMEMBERED = 4096
_FLAKY_RUNS = 4
_digests: dict[str, str] = {}
"""By case: a checksum of the unchanged kernels' results."""


@dataclass(frozen=True)
class _Job:
    evidence: list[str]
    batches: list[list[str]]
    """Known cases. The first of each batch may need the compiler."""
    cost_limit: float
    """For those."""
    needs_far: bool
    """Whether to start with tensors past 2^31 elements, where the harness allows them."""
    avoid: list[str]
    """Cases that ended an earlier worker."""
    failing: list[str]
    """The gates, with their kinds, that the unchanged kernels are known to break."""
    seed: int
    learned: Mapping[str, Any]


def try_mutant(
    target: Target,
    device: str,
    status: SharedStatus,
    source: dict[str, Any],
    edit: dict[str, Any],
    scratch: str,
    budget: dict[str, Any],
    **job: Any,
) -> dict[str, Any]:
    """A job. If it returns `lost`, the device failed, and its trial is only a suspicion."""
    change = planting.Planting(KernelSource(**source), Edit(**edit), scratch)
    return _Trial(target, device, status, change, Budget(**budget), _Job(**job)).run()


def passes(target: Target, device: str, status: SharedStatus, case: str) -> bool:
    """A job: whether the unchanged kernels pass the case."""
    status.post(case.encode())
    verdict = verdict_of(InProcessExecutor(target, device, status), ExecRequest(Case.loads(case)))
    return verdict.outcome == "judged" and not verdict.violations


class _Trial:
    def __init__(
        self,
        target: Target,
        device: str,
        status: SharedStatus,
        change: planting.Planting,
        budget: Budget,
        job: _Job,
    ) -> None:
        self._target, self._change, self._budget, self._job = target, change, budget, job
        self._device, self._status = device, status
        self._search = Search(target, device, status, job.seed, job.learned, self._execute, False)
        if budget.cases is None:
            self._search.share_the_device()
        self._draws = _DRAWS_FOR_A_KNOWN_CASE[device.partition(":")[0]]
        self._batches = deque(job.batches)
        self._given: str | None = None
        self._may_compile = True
        self._began, self._uncounted = time.monotonic(), 0.0
        self._ran = self._judged = self._compiles = self._refused = 0
        self._end: Trial | None = None
        self._differed: Trial | None = None
        self._why_unjudged, self._is_lost = "no case ran its line", False
        self._found: list[Any] = []

    def run(self) -> dict[str, Any]:
        if self._job.needs_far:
            self._try_far_cases()
        cases = self._cases()
        self._search.fuzz(self._is_over, lambda: next(cases))
        passed = (
            Trial(Outcome.SAME) if self._judged else Trial(Outcome.UNJUDGED, self._why_unjudged)
        )
        trial = self._end or self._differed or passed
        counts = self._judged, self._compiles, round(time.monotonic() - self._began, 3)
        trial = Trial(trial.outcome, trial.detail, trial.gate, trial.case, *counts)
        return {"trial": asdict(trial), "lost": self._is_lost, "known": self._found}

    def _try_far_cases(self) -> None:
        """They are kept from the search, which would mutate them. Their time is not counted."""
        began, small = time.monotonic(), Case.loads(self._batches[0][0])
        self._status.enter(Phase.OURS)
        for case in grown_far(self._target, self._device, small):
            if not self._end:
                self._execute(ExecRequest(case, effort=Effort.SEARCH, repeats=When.NEVER))
        self._status.enter(Phase.IDLE)
        self._uncounted = time.monotonic() - began

    def _is_over(self) -> bool:
        seconds, cases = self._budget.seconds or math.inf, self._budget.cases or math.inf
        is_late = self._ran and time.monotonic() - self._began - self._uncounted > seconds
        is_done = self._ran >= cases or self._refused > 100 * cases
        return bool(self._end or self._is_lost or is_late or is_done)

    def _cases(self) -> Iterator[str | None]:
        """Known cases a batch at a time, and between them None, for cases drawn near them."""
        while self._batches:
            batch = self._batches.popleft()
            for position, self._given in enumerate(batch):
                self._may_compile = position == 0
                yield self._given
            self._given, self._may_compile = None, False
            yield from [None] * (len(batch) * self._draws)
        while True:
            self._may_compile = not self._batches
            self._given = self._batches.popleft()[0] if self._batches else None
            self._may_compile |= self._given is not None
            yield self._given

    def _execute(self, request: ExecRequest) -> ExecResult:
        text = request.case.dumps()
        if text in self._job.avoid:
            self._refused += 1
            return ExecResult(Verdict("invalid", note="it ended an earlier worker"))
        has_compiles = self._compiles < (self._budget.compiles or math.inf)
        request = replace(request, may_compile=self._may_compile and has_compiles)
        if self._given:
            request = replace(request, witnesses=When.ALWAYS, cost_limit=self._job.cost_limit)
        with self._change.planted():
            sample = self._search.sample(request, self._guides)
        self._uncounted += sample.trace.compile_seconds
        self._compiles += request.may_compile and sample.trace.compile_seconds > 0
        if sample.result.needs_compile is None:
            self._ran += 1
            self._judge(sample)
        else:
            self._refused += 1
            self._batches += [[text]] * bool(self._given and has_compiles)
        return sample.result

    def _guides(self, sample: Sample) -> bool:
        return self._ran_the_line(sample) and not sample.request.case.is_large

    def _ran_the_line(self, sample: Sample) -> bool:
        return not sample.features.isdisjoint(self._job.evidence)

    def _judge(self, sample: Sample) -> None:
        verdict, text = sample.verdict, sample.request.case.dumps()
        if verdict.device_lost:
            self._is_lost = True
            self._end = Trial(Outcome.UNJUDGED, verdict.note)
            self._end = _killed(verdict.violations[0], text) if verdict.violations else self._end
        elif (error := sample.error) and planting.is_build_error(error) and not _strayed(sample):
            if self._unchanged(sample.request, When.NEVER).error is None:
                self._end = Trial(Outcome.UNCOMPILABLE, cache.reason(error))
        elif verdict.violations and (violation := self._own_violation(sample)):
            self._judged += 1
            self._end = _killed(violation, text)
        elif verdict.violations:
            self._why_unjudged = "the unchanged kernels fail the same cases"
        elif verdict.outcome != "judged" and not sample.results:
            self._why_unjudged = verdict.note[:300]
        elif self._ran_the_line(sample):
            self._judged += verdict.outcome == "judged"
            if self._differed is None:
                self._compare(sample)

    def _own_violation(self, sample: Sample) -> Violation | None:
        """One that the full judgement confirms, and that the unchanged kernels do not share."""
        request, violations = sample.request, sample.verdict.violations
        usual = self._unchanged(request, When.ALWAYS)
        if not (violations := _beyond(violations, usual.verdict)):
            return None
        is_flaky = any(f"{v.gate}:{v.kind}" in self._job.failing for v in violations)
        if is_flaky or not any(v.tolerance_free or v.drift > _GROSS for v in violations):
            request = ExecRequest(request.case)
            for _ in range(_FLAKY_RUNS if is_flaky else 1):
                with self._change.planted():
                    again = {family(v) for v in self._search.sample(request).verdict.violations}
                violations = tuple(v for v in violations if family(v) in again)
                if violations and is_flaky:
                    violations = _beyond(violations, self._unchanged(request, When.ALWAYS).verdict)
                if not violations:
                    return None
        if "ORD-02:repeat" in self._job.failing:  # It comes and goes in the unchanged kernels.
            violations = tuple(v for v in violations if (v.gate, v.kind) != ("ORD-02", "repeat"))
        is_drawn = not (self._given or request.case.is_large)
        if violations and is_drawn and not usual.verdict.violations:
            self._found.append(asdict(usual.known(self._target)))
        return violations[0] if violations else None

    def _compare(self, sample: Sample) -> None:
        """Notes whether the results differ from the unchanged kernels', and not by chance."""
        request, text = sample.request, sample.request.case.dumps()
        if len(_digests) > _MOST_REMEMBERED:
            _digests.clear()
        if text not in _digests:
            _digests[text] = outputs.digest(self._unchanged(request, When.NEVER).results)
        if (digest := outputs.digest(sample.results)) == _digests[text]:
            return
        usual = self._unchanged(request, When.NEVER)
        with self._change.planted():
            again = self._search.sample(usual.request)
        if (outputs.digest(again.results), outputs.digest(usual.results)) == (
            digest,
            _digests[text],
        ):
            if detail := _difference(sample.results, usual.results):
                self._differed = Trial(Outcome.DIFFERED, detail, case=text)

    def _unchanged(self, request: ExecRequest, checks: When) -> Sample:
        repeats = checks if request.repeats is not When.NEVER else When.NEVER
        request = replace(request, may_compile=True, repeats=repeats, witnesses=checks)
        sample = self._search.sample(request)
        self._uncounted += sample.trace.compile_seconds
        self._is_lost |= sample.verdict.device_lost
        return sample


def _killed(violation: Violation, case: str) -> Trial:
    return Trial(Outcome.KILLED, violation.message, f"{violation.gate}:{violation.kind}", case)


def _strayed(sample: Sample) -> bool:
    return any(violation.gate == "MEM-01" for violation in sample.verdict.violations)


def _beyond(violations: tuple[Violation, ...], usual: Verdict) -> tuple[Violation, ...]:
    """Those that the unchanged kernels' verdict neither has nor could be hiding."""
    if usual.outcome in ("invalid", "unsettled") or any(map(hides_results, usual.violations)):
        return ()
    shared = {family(violation) for violation in usual.violations}
    return tuple(violation for violation in violations if family(violation) not in shared)


def _difference(
    results: Mapping[str, torch.Tensor | None], usual: Mapping[str, torch.Tensor | None]
) -> str:
    """Describes the result that differs most. Empty if only the signs of zeros do."""
    gaps = {}
    for place, got in results.items():
        if got is not None and (want := usual.get(place)) is not None and got.numel():
            got, want = got.double(), want.double()
            is_same = (got == want) | (got.isnan() & want.isnan())
            gap = (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max()
            scale = want.nan_to_num(0, 0, 0).abs().max()
            gaps[place] = float(gap / scale if scale else gap)
    place = max(gaps, key=lambda place: gaps[place], default="")
    if gaps.get(place) == math.inf:
        return f"{place} differs in its NaN or Inf"
    return f"{place} differs by {gaps[place]:.1e} of its scale" if gaps.get(place) else ""
