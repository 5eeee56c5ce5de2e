"""From two files to a plan: sizes, matched parameters, the mode to compare in, and gradients."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from fuzzkern.audit import cases
from fuzzkern.audit.files import Files
from fuzzkern.audit.pair_executor import NoVerdict, PairExecutor, quick_request
from fuzzkern.audit.suite import Suite
from fuzzkern.errors import HarnessError
from fuzzkern.model.executor import When, verdict_of
from fuzzkern.model.gates import GATES
from fuzzkern.model.shapes import evaluate
from fuzzkern.model.symptoms import WRONG_RESULT, family
from fuzzkern.model.verdict import Verdict
from fuzzkern.synth.plan import Link, Match, Plan
from fuzzkern.workers.deaths import Death

_QUICK = 1e5
"""Estimated microseconds for a case."""
_AGREEMENT = 0.02
"""Of the largest element. A wrong parameter or mode errs by far more, lost precision by less."""
_MOST_SURVEYS = 4096
_surveys: dict[tuple[str, str, int], dict[str, Any]] = {}


def survey(executor: PairExecutor, files: Files, memory: int) -> tuple[Plan, int]:
    """The plan so far, and the bytes that KernelBench's check needs at the declared size.

    It is inferred before the candidate loads, and so serves every later candidate for that task.
    """
    key = files.task_digest, executor.target.zygote.device, memory
    if (answer := _surveys.get(key)) is None:
        try:
            answer = executor.ask("survey", memory=memory)
        except Death as death:
            if death.how != "ended" or death.came_from_outside:  # It may be sound, and only large.
                raise NoVerdict(
                    f"the sizes of {files.reference} were not inferred: {death}"
                ) from None
            raise HarnessError(f"{files.reference}: {death}") from None
        if len(_surveys) >= _MOST_SURVEYS:
            _surveys.clear()
        _surveys[key] = answer
    return Plan.from_json(answer["plan"]), answer["loose"]


def load(executor: PairExecutor, files: Files, plan: Plan) -> Plan:
    try:
        return replace(plan, importable=executor.ask("load"))
    except Death as death:
        if death.came_from_outside or death.how == "memory":
            raise NoVerdict(f"while {files.candidate} loaded, {death}") from None
        if death.how != "ended":
            raise HarnessError(f"{files.candidate}: while it loaded, {death}") from None
        return replace(plan, importable=False)


def adopt_match(executor: PairExecutor, plan: Plan, interpreted: bool, notes: list[str]) -> None:
    """Makes the executor adopt the parameter links and modes under which the pair agrees best."""
    match = _match(executor, plan)
    guesses, doubt = match.guesses, match.doubt
    if interpreted and _is_slow(executor, _linked(plan, guesses[0])):
        plan = replace(plan, reduced=plan.smaller)
    if plan.takes_floats and plan.importable and _needs_floats(executor, _linked(plan, guesses[0])):
        plan = replace(plan, float_inputs=True)
        notes.append("the candidate gets integer and bool inputs as floats, as in KernelBench")
    options = [_linked(plan, links) for links in guesses]
    if doubt or len(plan.training) > 1:
        for option in options:
            modes = [
                mode for mode in plan.training if _is_near(_first_verdict(executor, option, mode))
            ]
            if modes:
                options, doubt = [replace(option, training=modes)], ""
                break
        else:
            options = [replace(options[0], training=[False])]
    if doubt and match.certain is not None:
        plain = _linked(plan, match.certain)
        verdict = _first_verdict(executor, plain, training=False)
        if verdict.outcome == "judged" and not _is_near(verdict):
            options, doubt = [replace(plain, training=[False])], ""
    if doubt:
        raise NoVerdict(
            f"{doubt} cannot be matched with certainty, and the outputs differ under every guess;"
            " give ModelNew's parameters the names and shapes of Model's"
        )
    settled = options[0]
    if len(settled.training) < len(plan.training):
        compared, other = ("training", "eval") if settled.training[0] else ("eval", "training")
        notes.append(f"compared in {compared} mode only: in {other} mode the outputs differ")
    varied = {name for name, link in settled.links.items() if link.varied}
    if kept := [s.path for n, s in plan.state.items() if s.variable and n not in varied]:
        if plan.importable:
            notes.append(f"not varied, for want of a plain counterpart: {', '.join(kept)}")
    if same := [
        n
        for n, each in plan.arguments.items()
        if each.constant and not each.role and n not in plan.structure
    ]:
        notes.append(f"not varied, since get_inputs draws nothing for it: {', '.join(same)}")
    if drawn := [name for name in plan.undeclared_integers if name not in same]:
        how = "with skewed draws" if plan.skews else "under other seeds"
        notes.append(f"varied only by calling get_inputs {how}: {', '.join(drawn)}")
    if plan.draws:
        notes.append("forward draws random numbers, so both models get the same ones")
    if not plan.sizes:
        notes.append("no other shape is tried, since no size of the task could be changed")
    if lost := [plan.state[name].path for name in plan.updated if name not in settled.updated]:
        notes.append(f"updates not compared, for want of a plain counterpart: {', '.join(lost)}")
    executor.adopt(settled)


def adopt_gradients(suite: Suite, notes: list[str]) -> None:
    """Makes the executor judge the gradients for which the candidate has a backward pass."""
    executor, before = suite.executor, suite.executor.plan
    violations = suite.first.violations
    if any(GATES[v.gate].aborts_call or GATES[v.gate].about_memory for v in violations):
        return  # Another call, with no probes, may fault the device.
    try:
        names = executor.ask("differentiable", dims=suite.base.dims)
    except Death as death:
        raise NoVerdict(f"on inputs that need gradients, {death}") from None
    if not names:
        if before.backward:
            raise NoVerdict("the task asks for gradients, and no input or parameter has one")
        return
    executor.amend(replace(before, grad=names))
    if before.backward:
        suite.rebase(suite.base.dims)
        return
    verdict = suite.judge(replace(suite.base, grad=executor.domain.grad), repeat=False)
    if any(
        v.kind == "exception" and "NotImplementedError" in v.message for v in verdict.violations
    ):
        executor.amend(before)
        notes.append("gradients are not compared: the backward pass raises NotImplementedError")


def _linked(plan: Plan, links: dict[str, Link]) -> Plan:
    """The plan with these links. An updated buffer is compared only if it has a counterpart."""
    plain = {name for name, link in links.items() if link.form != "transposed"}
    updated = [name for name in plan.updated if name in plan.arguments or name in plain]
    return replace(plan, links=links, updated=updated)


def _needs_floats(executor: PairExecutor, plan: Plan) -> bool:
    """Whether the pair agrees only once the candidate's inputs are cast as KernelBench casts."""

    def works(option: Plan) -> bool:
        verdict = _first_verdict(executor, option, plan.training[-1])
        return _is_near(verdict) and all(v.kind == "value" for v in verdict.violations)

    return not works(plan) and works(replace(plan, float_inputs=True))


def _match(executor: PairExecutor, plan: Plan) -> Match:
    """A constructor may refuse all sizes but the declared one, at which weights may well fit."""
    if not (plan.importable and plan.state):
        return Match([{}], "")
    shapes = (entry.shape for entry in plan.state.values())
    weights = sum(math.prod(evaluate(axis, plan.declared) for axis in shape) for shape in shapes)
    complaints, last = [], plan.declared if weights <= plan.elements else plan.largest
    for dims, _ in itertools.groupby([plan.reduced, plan.largest, last]):
        try:
            found = executor.ask("match", plan=plan.to_json(), dims=dims)
        except HarnessError as error:
            complaints.append(str(error))
        except Death as death:  # If it dies in the first case too, that is a finding.
            return Match([{}], f"the parameters (while they were matched, {death})")
        else:
            guesses = [guess for guess, _ in itertools.groupby(map(_links, found["guesses"]))]
            return Match(guesses, found["doubt"], found["certain"] and _links(found["certain"]))
    if plan.largest == plan.declared:
        return Match([{}], f"the parameters ({complaints[0]})")  # Likewise if it raises there.
    raise NoVerdict(f"ModelNew cannot be built at any size that fits: {complaints[-1]}")


def _links(data: dict[str, Any]) -> dict[str, Link]:
    return {name: Link(**link) for name, link in data.items()}


def _is_slow(executor: PairExecutor, plan: Plan) -> bool:
    executor.adopt(plan)
    case = cases.ordinary(plan, executor.domain, plan.reduced)
    verdict = verdict_of(executor, quick_request(case, cost_limit=_QUICK))
    return verdict.outcome == "invalid" and verdict.cost > 0


def _first_verdict(executor: PairExecutor, plan: Plan, training: bool) -> Verdict:
    """That on the outputs for ordinary values, at the first size that is not refused. Outputs
    that are roughly right pass, with no witness."""
    executor.adopt(replace(plan, training=[training], updated=[]))
    for dims, _ in itertools.groupby(cases.first_sizes(executor)):
        case = cases.ordinary(plan, executor.domain, dims)
        verdict = verdict_of(executor, quick_request(case, witnesses=When.NEVER))
        if verdict.outcome != "rejected":
            break
    if verdict.outcome == "invalid" and not training:
        raise NoVerdict(verdict.note)
    return verdict


def _is_near(verdict: Verdict) -> bool:
    """Whether the outputs nearly agree, or fail in a way that no parameter's value could cause."""
    wrong = [v for v in verdict.violations if family(v) == WRONG_RESULT]
    by_values = [v for v in wrong if not GATES[v.gate].about_memory]
    near = all(v.kind == "value" and v.drift < _AGREEMENT for v in by_values)
    return near and verdict.outcome == "judged"
