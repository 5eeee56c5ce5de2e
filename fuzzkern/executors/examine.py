"""The steps of `InProcessExecutor` for one call: reference, kernel, comparison, repeats, gates."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fuzzkern.executors import memory_needs, reference_doubts, remarks, tiled
from fuzzkern.executors.autotuning import with_tuning
from fuzzkern.executors.operators import check_operators
from fuzzkern.executors.races import with_races
from fuzzkern.executors.staleness import Compare, stale_output
from fuzzkern.fuzzer.sizes import SMALL_CASE, takes_much_memory
from fuzzkern.harness.target import Target
from fuzzkern.inputs.base import input_name
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import Effort, ExecOptions, ExecRequest, When
from fuzzkern.model.trace import NeedsCompile, TooCostly, Trace, Unrunnable
from fuzzkern.model.verdict import IN_THE_REFERENCE, Outcome, Verdict
from fuzzkern.oracle import gates, gross, harm, outputs, properties
from fuzzkern.oracle.compare import Comparison, ValueOracle
from fuzzkern.oracle.exercised import LONG_REDUCTION
from fuzzkern.oracle.noise import MARGIN, Arithmetic
from fuzzkern.runtime import large_memory
from fuzzkern.runtime.call import Call, build_call
from fuzzkern.runtime.grad_mode import allowing_gradients
from fuzzkern.runtime.history import call_earlier
from fuzzkern.runtime.kernel import Conditions, Run, Runner, is_lost
from fuzzkern.runtime.memory import POISONS, wrap_zones
from fuzzkern.runtime.modes import ELEMENT_COST
from fuzzkern.runtime.outputs import Masks, zeroed
from fuzzkern.runtime.reference.expected import Expected, run_reference
from fuzzkern.runtime.repeats import repeat, repeat_often
from fuzzkern.runtime.tiled.call import judged_call
from fuzzkern.runtime.tiled.runner import TiledRunner

_REFERENCE_ALLOWANCE = 3e5
"""The reference's least cost limit, or a case tried on a small one would never reach the kernel."""
_REFERENCE_FAULTED = "the device faulted before the kernel ran, as for an index out of range"
_OVERHEAD = 1500.0
_PASSES_PER_ELEMENT = 12
"""What building, guarding and comparing add to a case's cost."""


class Hooks(NamedTuple):
    """What the executor is told, and asked, while a call is examined."""

    clock: Clock
    is_due: Callable[[When], bool]
    on_trace: Callable[[Trace], None]
    on_observation: Callable[[gates.Observation], None]


class Started(NamedTuple):
    """A case whose reference has run, and its kernel once."""

    runner: Runner
    run: Run


def examine_case(
    target: Target, device: str, request: ExecRequest, hooks: Hooks, started: Started | None = None
) -> Verdict:
    """Builds the case and examines it. One that cannot be judged here comes back invalid."""
    case = request.case
    hooks.clock.enter(Phase.OURS)
    held = contextlib.ExitStack()  # Until an exception has let go of its tensors.
    try:
        cases = case, *(earlier.case for earlier in case.history)
        has_large_results = memory_needs.has_large_results(target, case, device)
        if has_large_results and request.cost_limit < math.inf:
            raise TooCostly("its results are too large, except for a large case")
        is_far = device != "cpu" and any(each.is_far for each in cases)
        if is_far or has_large_results or any(takes_much_memory(c, target.domain) for c in cases):
            is_ordinary = not (is_far or has_large_results or case.is_large or case.history)
            needed = memory_needs.bytes_for_inputs(target, case) if is_ordinary else math.inf
            held.enter_context(large_memory.held(device, hooks.clock, needed))
        with allowing_gradients(bool(case.grad)):
            for earlier in case.history:
                call = judged_call(target, earlier.case, device)
                call_earlier(target, call, earlier.times, hooks.clock)
            if case.is_large:
                verdict = _examine_large(target, device, request, hooks)
            else:
                call = started.runner.call if started else build_call(target, case, device)
                verdict = examine(target, call, request, hooks, started=started)
        return verdict.after_calls(case.earlier_calls)
    except TooCostly as reason:
        spent = request.cost_limit + target.domain.elements(case.dims) * _element_cost(device)
        return Verdict("invalid", note=str(reason), cost=min(spent, 1e9))
    except NeedsCompile:
        raise
    except Unrunnable as reason:
        return Verdict("invalid", note=str(reason))
    except (RuntimeError, MemoryError) as error:
        if gates.is_out_of_memory(error):
            note = memory_needs.out_of_memory(device) if case.is_large else "out of memory"
            return Verdict("invalid", note=note, cost=min(request.cost_limit, 1e9))
        if not is_lost(device):
            raise
        return Verdict(
            "invalid", note=f"the device failed outside the kernel: {error}"[:300], device_lost=True
        )
    finally:
        held.close()
        hooks.clock.enter(Phase.IDLE)


def _examine_large(target: Target, device: str, request: ExecRequest, hooks: Hooks) -> Verdict:
    """Running out of memory is never the kernel's fault here."""
    case = request.case
    if reason := memory_needs.shortage(target, case, device):
        raise Unrunnable(reason)
    large_memory.wait_for(memory_needs.bytes_needed(target, case, device), device)
    if case.periods:  # A property may not hold of elements from several copies.
        target = _without_properties(target)
    call = judged_call(target, case, device)
    with wrap_zones(memory_needs.has_room_for_wrap_zones(target, case, device)):
        verdict = examine(target, call, request, hooks, case if case.periods else None)
    if verdict.note.startswith("memory ran out") or "memory" in [
        v.kind for v in verdict.violations
    ]:
        raise MemoryError
    return verdict


@functools.lru_cache(maxsize=8)
def _without_properties(target: Target) -> Target:
    return replace(target, ensures=()) if target.ensures else target


def runner_for(target: Target, call: Call, options: ExecOptions, clock: Clock) -> Runner:
    """Runs the reference, and returns what runs the kernel. It may raise `ReferenceRaised`."""
    is_search = options.effort is Effort.SEARCH
    expected = run_reference(target, call, _reference_allowance(options), fast=is_search)
    # Torch's kernels assert later, and the kernel's first wait would get the blame.
    if (options.blocking or not is_search) and is_lost(call.device):
        raise ReferenceRaised(_REFERENCE_FAULTED)
    precision = options.precision or target.precision.get(call.dtype)
    margin = MARGIN * Arithmetic.of(call.dtype, precision).roundoff
    limits = options.cost_limit, options.may_compile
    return Runner(target, call, expected, clock, *limits, margin, options.blocking)


def _reference_allowance(options: ExecOptions) -> float:
    return max(options.cost_limit, _REFERENCE_ALLOWANCE)


def first_conditions(call: Call) -> Conditions:
    poison = POISONS[call.seed % 2]
    return Conditions(poison, poison)


def examine(
    target: Target,
    call: Call,
    options: ExecOptions,
    hooks: Hooks,
    whole: Case | None = None,
    started: Started | None = None,
) -> Verdict:
    """Returns the call's verdict. Raises Unrunnable if it cannot be judged here.

    If the call is the tile of a `whole` case, the kernel gets that.
    """
    final = options.effort is Effort.CONFIRM
    try:
        runner = started.runner if started else runner_for(target, call, options, hooks.clock)
    except ReferenceRaised as error:
        lost = is_lost(call.device)
        note = f"{_REFERENCE_FAULTED if lost else error} {IN_THE_REFERENCE}"
        return Verdict("invalid", note=note, device_lost=lost)
    expected, precision = runner.expected, options.precision or target.precision.get(call.dtype)
    runner = TiledRunner.of(runner, whole, _reference_allowance(options)) if whole else runner
    if started:
        run = started.run
    elif (options.gross or not options.probes) and call.device != "cpu":  # One build fewer.
        run = runner.run(first_conditions(call))
    else:
        run = runner.first_run(first_conditions(call), options.profiled)
    hooks.on_trace(run.trace)
    if (fault := run.trace.fault) and fault.instrumented:
        note = f"{fault.kernel} faulted the device with probes inside"
        return Verdict("invalid", note=note, device_lost=True)
    elements = sum(operand.values.numel() for _, operand in call.operands())
    results = expected.results if target.has_reference else run.results
    elements += sum(result.numel() for result in results.values() if result is not None)
    returned = expected.outputs if target.has_reference else run.outputs
    base = Verdict(
        "judged",
        cost=_OVERHEAD + expected.cost + run.cost + elements * _element_cost(call.device),
        output_shapes=tuple(tuple(out.shape) for out in returned.values() if torch.is_tensor(out)),
        config_count=run.trace.config_count + run.trace.small_cards,
        configs=run.trace.configs,
    )
    if run.error is not None and not run.device_lost:
        if isinstance(run.error, target.rejects):
            return replace(base, outcome="rejected", note=f"the kernel refused: {run.error!r}")
        if gates.is_out_of_memory(run.error) and whole:
            raise MemoryError
        if gates.is_out_of_memory(run.error) and elements >= SMALL_CASE:
            raise TooCostly("out of memory")

    def compare(call: Call, wanted: Expected, run: Run) -> Comparison:
        results, gaps = run.results, run.gaps
        if isinstance(runner, TiledRunner):
            results = {place: got for place, got in results.items() if runner.is_compared(place)}
        if options.gross and (found := gross.gross_errors(results, wanted, options.gross)):
            return found
        lenient = not hooks.is_due(options.witnesses)
        if wanted is not expected:  # Other values may have other masks. Both have to hold.
            results, gaps = _under(wanted.masks, results), {}
            wanted = replace(wanted, results=_under(run.masks, wanted.results))
        oracle = ValueOracle(target, call.logical, wanted, hooks.clock, precision, final, lenient)
        return oracle.compare(results, gaps)

    seen, comparison = _observe(runner, run, options, hooks, compare)
    seen = seen if whole else with_tuning(runner, seen, compare)  # Trial runs copy tensors.
    seen = seen if whole else with_races(runner, seen, compare, thorough=final)
    operators = check_operators(runner, seen.run, lambda: hooks.is_due(options.repeats))
    seen = replace(seen, operators=operators.violations)
    hooks.on_observation(seen)
    violations = [
        replace(v, backward=True) if places.is_gradient(v.place) else v
        for v in gates.violations(seen)
    ]
    remark = ""
    if doubt := reference_doubts.doubt(seen, comparison, violations, quick=bool(options.gross)):
        remark, violations = doubt
        comparison = Comparison(undecidable=remark)
    # On a GPU this waits for the device, so it shares the cases that get the costly checks.
    if options.remarks and not remark and (call.device == "cpu" or seen.repeats):
        remark = remarks.minted(call.logical, expected)
    # A wrong value's gate is not known yet, so its waiver is for triage to apply.
    waivers = {v: v.kind != "value" and v.waiver(target.waive) for v in violations}
    standing = harm.measured(
        seen,
        (v for v in violations if not waivers[v]),
        lambda other: compare(call, expected, other).mismatches,
    )
    witness_cost = 0 if comparison.mismatches else comparison.cost
    outcome: Outcome = "judged"
    if not standing and (comparison.unsettled or comparison.undecidable):
        outcome = "unsettled" if comparison.unsettled else "undecidable"
    verdict = replace(
        base,
        outcome=outcome,
        note=comparison.unsettled or comparison.undecidable,
        violations=standing,
        waived=tuple(key for key in waivers.values() if key),
        witnesses=comparison.witnesses,
        cost=base.cost + witness_cost,
        witness_cost=witness_cost,
        proof_cost=comparison.cost - witness_cost,
        exercised=_exercised(seen) + ("native",) * comparison.excused + operators.exercised,
        ratio=comparison.ratio,
        drift=comparison.drift,
        device_lost=seen.run.device_lost,
        gradients=_gradients_seen(target, call, run),
        remark=remark or operators.gap or seen.delay_gap,
        scales=harm.scales(seen) if options.scales and not seen.run.device_lost else {},
        **_kept_outputs(seen, bool(standing), final),
    )
    if whole and isinstance(runner, TiledRunner):
        return tiled.concluded(verdict, runner, seen, whole, quick=bool(options.gross))
    return verdict


def _under(masks: Masks, results: Mapping[str, Any]) -> dict[str, Any]:
    return {p: got if got is None else zeroed(got, masks.get(p)) for p, got in results.items()}


def _gradients_seen(target: Target, call: Call, run: Run) -> tuple[str, ...]:
    """The inputs whose gradients were checked. Only a reference can say that None is right."""
    seen = {p for p, got in run.results.items() if got is not None or target.has_reference}
    return tuple(dict.fromkeys(input_name(n) for n in call.grad if places.gradient(n) in seen))


def _kept_outputs(seen: gates.Observation, is_wrong: bool, final: bool) -> dict[str, Any]:
    if seen.run.device_lost or not (is_wrong or final):
        return {}
    results = seen.run.results
    excerpt = outputs.excerpt(results, seen.expected.results, seen.mismatches) if is_wrong else ""
    return {"digest": outputs.digest(results), "outputs": excerpt}


def _observe(
    runner: Runner, run: Run, options: ExecOptions, hooks: Hooks, compare: Compare
) -> tuple[gates.Observation, Comparison]:
    """Compares the first run's results, and then makes the repeats and the staleness check."""
    seen = gates.Observation(runner.target, runner.call, runner.expected, run)
    strayed = run.trace.bad_access and not _waives_bounds(runner.target)
    if run.device_lost or (strayed and not run.forward_sound):
        return seen, Comparison()
    try:
        comparison = compare(runner.call, runner.expected, run)
    except (RuntimeError, MemoryError) as error:
        if not gates.is_out_of_memory(error):
            raise
        return seen, Comparison(unsettled="memory ran out while its results were compared")
    seen = replace(seen, mismatches=tuple(comparison.mismatches))
    doubted = not options.gross and (comparison.mismatches or comparison.unsettled)
    if run.error is not None or strayed or not (hooks.is_due(options.repeats) or doubted):
        return seen, comparison
    try:
        repeats = repeat(runner, run, thorough=options.effort is Effort.CONFIRM)
    except (Unrunnable, RuntimeError, MemoryError) as error:
        is_a_limit = isinstance(error, Unrunnable) or gates.is_out_of_memory(error)
        if not (is_a_limit and comparison.mismatches):
            raise
        return seen, comparison  # The first run was wrong, whatever stops a second.
    if repeats.other.error is not None:
        if isinstance(repeats.other.error, runner.target.rejects):
            return seen, comparison
        return replace(seen, run=repeats.other, mismatches=()), comparison
    # Atomics make repeats differ, which must not hide a stale cache.
    # With no reference there is no budget by which to tell the two apart.
    has_budget = runner.target.has_reference
    by_atomics = has_budget and repeats.cause in ("chance", "reverse")
    is_tiled = isinstance(runner, TiledRunner)  # Its tensors are gone once a run ends.
    if is_tiled or comparison.mismatches or (repeats.differing and not by_atomics):
        return replace(seen, repeats=repeats), comparison
    stale = stale_output(runner, repeats.other, compare)
    if stale and not has_budget and (unsteady := repeat_often(runner, run)):
        repeats, stale = unsteady, None
    return replace(seen, repeats=repeats, stale=stale), comparison


def _element_cost(device: str) -> float:
    return _PASSES_PER_ELEMENT * ELEMENT_COST[device.partition(":")[0]]


def _waives_bounds(target: Target) -> bool:
    return any(key.startswith("MEM-01") for key in target.waive)


def _exercised(seen: gates.Observation) -> tuple[str, ...]:
    """Returns the optional checks that ran on this case."""

    def is_judged(place: str) -> bool:
        result = seen.run.results[place]
        mask = None if seen.run.device_lost else seen.run.masks.get(place)
        return result is not None and result.numel() > 0 and (mask is None or bool(mask.any()))

    checks = {
        "values": seen.target.has_reference and any(map(is_judged, seen.run.results)),
        "gradients": any(map(places.is_gradient, seen.run.results)),
        "properties": bool(properties.applicable(seen)),
        "delays": seen.was_delayed,
        "repeats": seen.repeats is not None,
        # A fast reference's sums cannot be seen, and it is there because they are long.
        "long sum": seen.expected.longest_sum >= LONG_REDUCTION or seen.expected.fused,
        "launches": seen.run.trace.launches > 0,
    }
    return tuple(name for name, done in checks.items() if done)
