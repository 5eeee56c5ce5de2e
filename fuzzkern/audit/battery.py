"""Runs an audit's fixed cases, and keeps what they show."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from fuzzkern.audit import cases
from fuzzkern.audit.pair_executor import PairExecutor
from fuzzkern.harness.domain import Dims
from fuzzkern.model import symptoms
from fuzzkern.model.case import Case
from fuzzkern.model.verdict import Verdict
from fuzzkern.oracle.exercised import tally
from fuzzkern.triage.triager import Suspect

_LEAST_ALLOWANCE = 5e6
"""Estimated microseconds for one case."""
_HOPELESS = 30
"""A size whose predicted cost is this many allowances is not started. A prediction is too high,
as it scales the fixed costs too."""
_MOST_DEATHS = 2


@dataclass
class Battery:
    examiner: PairExecutor
    seconds: float
    alarm: Callable[[], None]
    """Is called at each suspect."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    refusals: dict[str, None] = field(default_factory=dict)
    untried: str = "it does not fit the memory cap"
    """Why the declared size was not judged; empty if it was."""
    imprecise: Suspect | None = None
    skipped: int = 0
    _deaths: int = 0

    @property
    def allowance(self) -> float:
        return max(self.seconds * 1e6, _LEAST_ALLOWANCE)

    @property
    def is_halted(self) -> bool:
        """Every further case would cost a timeout or a new worker."""
        return self._deaths >= _MOST_DEATHS

    @property
    def usual_doubt(self) -> str:
        """What most often kept a case from being judged."""
        verdicts = self.verdicts.values()
        notes = Counter(v.note for v in verdicts if v.outcome not in ("judged", "rejected"))
        return max(notes, key=notes.__getitem__, default="")

    def ordinary(self, dims: Dims) -> Case:
        return cases.ordinary(self.examiner.plan, self.examiner.domain, dims)

    def begin(self) -> Verdict:
        """Finds the size that the other cases use: the reduced one, unless that is refused."""
        plan = self.examiner.plan
        self.base = self.ordinary(plan.reduced)
        verdict = self.run(self.base, first=True)
        if verdict.outcome == "rejected":
            self.base = self.ordinary(plan.largest)
            verdict = self.run(self.base, first=True)
        self.first = verdict
        return verdict

    def launches_nothing(self) -> bool:
        """Whether the candidate ran to its end on torch's operators alone."""
        examiner, first = self.examiner, self.first
        if first.outcome != "judged" or any(v.gate[:3] == "RUN" for v in first.violations):
            return False
        if not examiner.launched:
            examiner.probe(self.base, repeat=False, watch=True)
        return not examiner.launched

    def try_declared(self) -> None:
        plan, domain = self.examiner.plan, self.examiner.domain
        if plan.largest != plan.declared:
            return
        case = self.ordinary(plan.declared)
        if self.is_halted:
            self.untried = "" if case == self.base else "it hangs or crashes at the reduced size"
            return
        growth = domain.elements(case.dims) / max(domain.elements(self.base.dims), 1)
        predicted = (self.first.cost - self.first.witness_cost) * growth
        if case != self.base and predicted > _HOPELESS * self.allowance:
            self.untried = "it would take too long on this device"
            return
        verdict = self.run(case)
        self.untried = verdict.note if verdict.outcome in ("invalid", "unsettled") else ""
        if self.untried:
            return
        self.run(cases.as_drawn(plan, case))
        if any(suspect.case == self.base for suspect in self.suspects) and not verdict.violations:
            self.base, self.first = case, verdict  # Or else that bug would hide the task's own.

    def find_footing(self) -> None:
        """If only reducing a dim makes the candidate fail, the other cases keep it as declared."""
        examiner, base = self.examiner, self.base.dims
        is_wrong = self.first.violations and not self.imprecise
        if not self.untried or self.is_halted or not (is_wrong or self.first.outcome == "rejected"):
            return
        for name, dims in cases.sections(examiner.plan, examiner.domain, base):
            if self._passes(dims) and not self._passes(dims | {name: base[name]}):
                self.base = self.ordinary(dims)
                self.first = self.run(self.base, first=True)
                return

    def _passes(self, dims: Dims) -> bool:
        """With tf32 allowed, since that is a matter of its own."""
        case = self.ordinary(dims)
        precision = "tf32" if case.dtype == "float32" else None
        verdict = self.examiner.probe(
            case, repeat=False, precision=precision, allowance=self.allowance
        )
        return verdict.outcome == "judged" and not verdict.violations

    def run_all(self, planned: Iterable[Case], deadline: float) -> None:
        for case in planned:
            if time.monotonic() < deadline and not self.is_halted:
                self.run(case, repeat=case.dims != self.base.dims or case.dtype != self.base.dtype)
            else:
                self.skipped += case.dumps() not in self.verdicts

    def run(self, case: Case, *, first: bool = False, repeat: bool = True) -> Verdict:
        if (key := case.dumps()) in self.verdicts:
            return self.verdicts[key]
        examiner = self.examiner
        verdict = examiner.probe(case, repeat=repeat, allowance=self.allowance)
        self.verdicts[key], before = verdict, examiner.calls_before
        self.counts.update(tally(case, examiner.domain, verdict))
        is_outside = case != cases.in_task(examiner.plan, case, self.base.dims)
        is_outside &= case != cases.in_task(examiner.plan, case, examiner.plan.declared)
        is_sound = verdict.outcome in ("judged", "rejected") and not verdict.violations
        self.counts["sound_outside"] += is_outside and is_sound
        self.counts["torch_errs_too"] += "native" in verdict.exercised
        if verdict.outcome == "rejected":
            self.refusals[verdict.note.removeprefix("the kernel refused: ")[:300]] = None
        for violation in symptoms.leading(verdict):
            suspect = Suspect(case, violation, self.counts["cases"], novel=True, before=before)
            self.suspects.append(replace(suspect, digest=verdict.digest, outputs=verdict.outputs))
            self.alarm()
            self._deaths += violation.kind in ("signal", "device", "exit", "memory")
            self._deaths += _MOST_DEATHS * (violation.gate == "RUN-02")
            if violation.kind == "value" and first and case.dtype == "float32":
                self._look_past_tf32(self.suspects[-1])
        return verdict

    def _look_past_tf32(self, suspect: Suspect) -> None:
        verdict = self.examiner.probe(suspect.case, repeat=False, precision="tf32")
        if verdict.outcome == "judged" and not symptoms.of_family(verdict, symptoms.WRONG_RESULT):
            self.imprecise, self.examiner.precision = suspect, "tf32"
