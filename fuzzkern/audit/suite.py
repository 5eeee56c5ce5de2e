"""Runs an audit's fixed cases (see cases.py), and collects their verdicts and suspects."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from fuzzkern.audit import cases
from fuzzkern.audit.helpers import Helper, share_out
from fuzzkern.audit.pair_executor import PairExecutor, TookTooLong, quick_request
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.executor import ExecRequest, When, verdict_of
from fuzzkern.model.gates import GATES
from fuzzkern.model.shapes import Dims
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.exercised import tally
from fuzzkern.triage.assessment import estimated
from fuzzkern.triage.attribution import GROSS_DRIFT
from fuzzkern.triage.triager import Suspect

_LEAST_COST_LIMIT = 5e6
"""Estimated microseconds for one case."""
_MOST_PREDICTED = 30
"""Times the cost limit. A predicted cost is too high, since it scales the fixed costs too."""
_LEAST_PATIENCE = 20.0
_MOST_DEATHS = 2
_CALLS = 3
"""Of the candidate, in a case that is repeated."""
_SLOW, _SLOW_WITNESS, _LONG_LOOP = 3e4, 7.5e4, 5e5
"""Estimated microseconds, which leave out most of a witness's work on the host."""


@dataclass
class Suite:
    executor: PairExecutor
    seconds: float
    on_suspect: Callable[[], None]
    helpers: Sequence[Helper] = ()
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, None] = field(default_factory=dict)
    untried: str = "it does not fit the memory cap"
    """Why the declared size was not judged; empty if it was."""
    imprecise: Suspect | None = None
    """The first case, if it fails by no more than tf32 operands explain."""
    core: dict[str, Verdict | None] = field(default_factory=dict)
    """The verdict on each core case; None if it was not run."""
    given_up: int = 0
    """Cases that took too long, and that the audit can do without."""
    _deaths: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cost_limit(self) -> float:
        return max(self.seconds * 1e6, _LEAST_COST_LIMIT)

    @property
    def patience(self) -> float:
        """Seconds, for a case that the audit can do without."""
        return _LEAST_PATIENCE + _CALLS * (self.cost_limit - _LEAST_COST_LIMIT) / 1e6

    @property
    def affordable_growth(self) -> float:
        """How many times larger than the first a case can be, and fit the cost limit with its
        repeats."""
        return max(self.cost_limit / (_CALLS * max(self.first.cost, 1)), 2)

    @property
    def is_halted(self) -> bool:
        """Whether workers have died so often that no further case is worth its timeout."""
        return self._deaths >= _MOST_DEATHS

    def serious_suspects(self) -> list[Suspect]:
        """Those that look worse than minor, tf32's errors aside."""
        domain, others = self.executor.domain, (s for s in self.suspects if s is not self.imprecise)
        return [s for s in others if not estimated(s.case, s.violation, domain).is_minor]

    @property
    def is_slow(self) -> bool:
        """Whether a case takes so long that further workers pay for their start."""
        return self.first.cost > _SLOW

    @property
    def spares_witnesses(self) -> bool:
        """Whether they are so slow that extreme values pass if they are roughly right."""
        first = self.first
        return max(first.witness_cost, first.proof_cost) > _SLOW_WITNESS * max(first.witnesses, 1)

    @property
    def commonest_doubt(self) -> str:
        """What most often kept a case from being judged."""
        verdicts = self.verdicts.values()
        notes = Counter(v.note for v in verdicts if not v.is_conclusive)
        return max(notes, key=notes.__getitem__, default="")

    def ordinary(self, dims: Dims) -> Case:
        return cases.ordinary(self.executor.plan, self.executor.domain, dims)

    def begin(self) -> Verdict:
        """Runs the first case: at the reduced size, or at ever larger ones while it is refused."""
        for dims in cases.first_sizes(self.executor):
            self.rebase(dims)
            if self.first.outcome != "rejected" and not self.first.blames_reference:
                break
        return self.first

    def rebase(self, dims: Dims) -> None:
        """Makes the ordinary case at `dims` the `base` of the others. `first` is its verdict."""
        self.base = self.ordinary(dims)
        self.first = self.run(self.base, first=True)

    def launches_a_kernel(self) -> bool | None:
        """False if the candidate ran to its end on torch's operators alone. None if it did not."""
        aborted = any(GATES[v.gate].aborts_call for v in self.first.violations)
        finished = self.first.outcome == "judged" and not aborted
        return self.executor.launches_a_kernel(self.base) if finished else None

    def try_declared(self) -> None:
        """Runs the declared size if it fits the memory and the time, or says in `untried` why
        not."""
        plan, domain = self.executor.plan, self.executor.domain
        if plan.largest != plan.declared:
            return
        case = self.ordinary(plan.declared)
        if self.is_halted:
            self.untried = "" if case == self.base else "it hangs or crashes at the reduced size"
            return
        growth = domain.elements(case.dims) / max(domain.elements(self.base.dims), 1)
        predicted = (self.first.cost - self.first.witness_cost) * growth
        trips = max((size / self.base.dims[n] for n, size in case.dims.items()), default=1)
        loops_long = plan.loops and self.first.cost * trips > _LONG_LOOP
        loops_long |= any(case.dims[name] > most for name, most in plan.longest.items())
        if case != self.base and (loops_long or predicted > _MOST_PREDICTED * self.cost_limit):
            self.untried = "it would take too long on this device"
            return
        try:
            with self.executor.within(self.patience):
                verdict = self.run(case)
        except TookTooLong as reason:
            self.untried = str(reason)
            return
        self.untried = verdict.note if verdict.outcome in ("invalid", "unsettled") else ""
        if self.untried:
            return
        self.run(cases.restructured(self.executor, cases.as_drawn(plan, case)))
        if any(suspect.case == self.base for suspect in self.suspects) and not verdict.violations:
            self.base, self.first = case, verdict  # Or else that bug would hide the task's own.

    def choose_base_size(self) -> None:
        """If only reducing a dim makes the candidate fail, the other cases keep it as declared."""
        executor, base = self.executor, self.base.dims
        is_wrong = self.first.violations and not self.imprecise
        if not self.untried or self.is_halted or not (is_wrong or self.first.outcome == "rejected"):
            return
        for name, dims in cases.sections(executor, base):
            reduced = dims | {name: base[name]}
            if self._passes(dims) and self._passes(executor.completed(reduced)) is False:
                self.rebase(dims)
                return

    def _passes(self, dims: Dims) -> bool | None:
        """Whether ordinary values pass at `dims`, with tf32 allowed: that is another finding.
        None if that takes too long."""
        case = self.ordinary(dims)
        precision = "tf32" if case.dtype == "float32" else None
        request = quick_request(case, precision=precision, cost_limit=self.cost_limit)
        try:
            with self.executor.within(self.patience):
                verdict = verdict_of(self.executor, replace(request, gross=GROSS_DRIFT))
        except TookTooLong:
            self.given_up += 1
            return None
        return verdict.outcome == "judged" and not verdict.violations

    def run_core(self, planned: Iterable[Case], is_over: Callable[[], bool], alone: bool) -> None:
        """A case that the search's short cuts leave unsettled gets the full judgement."""
        planned = list(planned)
        self._run_all(planned, is_over, alone, settle=True)
        self.core |= {case.dumps(): self.verdicts.get(case.dumps()) for case in planned}

    def run_all(self, planned: Iterable[Case], deadline: float) -> None:
        def is_over() -> bool:
            return time.monotonic() >= deadline

        self._run_all([*takewhile(lambda _: not is_over(), planned)], is_over, False, settle=False)

    def _run_all(
        self, planned: list[Case], is_over: Callable[[], bool], alone: bool, settle: bool
    ) -> None:
        """Unless `alone`, the helpers take a share. Suspects are listed in the cases' order."""
        new = {key: case for case in planned if (key := case.dumps()) not in self.verdicts}

        def work(executor: PairExecutor, case: Case) -> None:
            try:
                with executor.within(math.inf if settle else self.patience):
                    self.run(case, repeat=self._is_new_form(case), settle=settle, executor=executor)
            except TookTooLong:
                with self._lock:
                    self.given_up += 1

        waiting = takewhile(lambda _: not (is_over() or self.is_halted), new.values())
        share_out(waiting, work, self.executor, () if alone or not new else self.helpers)
        order = {key: at for at, key in enumerate(new)}
        self.suspects.sort(key=lambda suspect: order.get(suspect.case.dumps(), -1))

    def _is_new_form(self, case: Case) -> bool:
        base = self.base
        return (case.dims, case.dtype, case.grad) != (base.dims, base.dtype, base.grad)

    def is_within_task(self, case: Case) -> bool:
        """Whether it has the task's dtype and layout, and sizes that stand for the task's."""
        plan = self.executor.plan
        sizes = (plan.declared, *plan.workloads, *[self.base.dims] * bool(self.untried))
        return case.dims in sizes and case == cases.in_task(plan, case, case.dims)

    def run(
        self,
        case: Case,
        *,
        first: bool = False,
        repeat: bool = True,
        settle: bool = False,
        executor: PairExecutor | None = None,
    ) -> Verdict:
        if (key := case.dumps()) in self.verdicts:
            return self.verdicts[key]
        executor = executor or self.executor
        is_lenient = not first and self.spares_witnesses and cases.has_extreme_values(case)
        verdict = self.judge(case, repeat, executor, When.NEVER if is_lenient else When.ALWAYS)
        if verdict.outcome == "unsettled" and (first or settle):
            verdict = verdict_of(executor, ExecRequest(case, repeats=When.NEVER))
        with self._lock:
            self._record(case, verdict, executor, first)
        return verdict

    def _record(self, case: Case, verdict: Verdict, executor: PairExecutor, first: bool) -> None:
        self.verdicts[case.dumps()], before = verdict, executor.calls_before
        self.counts.update(tally(case, executor.domain, verdict))
        is_outside = case != cases.in_task(executor.plan, case, self.base.dims)
        is_outside &= not self.is_within_task(case)
        is_sound = verdict.is_conclusive and not verdict.violations
        self.counts["sound_outside"] += is_outside and is_sound
        self.counts["torch_errs_too"] += "native" in verdict.exercised
        if verdict.outcome == "rejected":
            self.refusals[verdict.note.removeprefix("the kernel refused: ")[:300]] = None
        for violation in symptoms.leading(verdict):
            suspect = Suspect(case, violation, self.counts["cases"], novel=True, before=before)
            known = {"digest": verdict.digest, "outputs": verdict.outputs}
            self.suspects.append(replace(suspect, proof_cost=verdict.proof_cost, **known))  # type: ignore[arg-type]
            self.on_suspect()
            self._deaths += violation.kind in ("signal", "device", "exit", "memory")
            self._deaths += _MOST_DEATHS * (violation.gate == "RUN-02")
            if violation.kind == "value" and first and case.dtype == "float32":
                self._allow_tf32_if_enough(self.suspects[-1])

    def judge(
        self,
        case: Case,
        repeat: bool = True,
        executor: PairExecutor | None = None,
        witnesses: When = When.ALWAYS,
    ) -> Verdict:
        """Runs a case within the cost limit, and records nothing."""
        repeats = When.ALWAYS if repeat else When.NEVER
        request = quick_request(
            case, repeats=repeats, witnesses=witnesses, cost_limit=self.cost_limit
        )
        return verdict_of(executor or self.executor, request)

    def _allow_tf32_if_enough(self, suspect: Suspect) -> None:
        verdict = verdict_of(self.executor, quick_request(suspect.case, precision="tf32"))
        if verdict.outcome == "judged" and not symptoms.of_family(verdict, symptoms.WRONG_RESULT):
            self.imprecise, self.executor.precision = suspect, "tf32"
