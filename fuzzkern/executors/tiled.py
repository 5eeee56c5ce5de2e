"""Completes the verdict on a tiled case, which `examine` has judged as if it were its tile."""

from __future__ import annotations

from dataclasses import replace

from fuzzkern.executors import memory_needs
from fuzzkern.model.case import Case
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.gates import GATES
from fuzzkern.model.trace import Unrunnable
from fuzzkern.model.verdict import Verdict, Violation
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime import large_memory
from fuzzkern.runtime.kernel import Run, is_lost
from fuzzkern.runtime.reference.dispatch import is_out_of_memory
from fuzzkern.runtime.tiled.runner import TiledRunner

NOT_COMPARED = "its memory accesses were checked, but not the values of"
_NOT_TILES = "the reference's own results at this size do not follow from those on a tile"


def concluded(
    verdict: Verdict, runner: TiledRunner, seen: Observation, case: Case, quick: bool
) -> Verdict:
    """Unless `quick`, a wrong value has to stand against the reference's own at the whole size."""
    violations = [_located(violation, runner, seen.run) for violation in verdict.violations]
    doubted = [v for v in violations if _is_by_value(v)]
    if (doubted or runner.odd_shapes) and not (quick or seen.run.device_lost):
        if second := _second_opinion(runner, seen.run, case):
            shapes = _wrong_shapes(runner, second[0])
            agreed = [v for v in doubted if _agrees(v.place, seen, second[1])]
            violations = [*shapes, *(v for v in violations if v not in agreed)]
            if agreed and not violations:
                return replace(verdict, outcome="undecidable", violations=(), note=_NOT_TILES)
        # torch's own operators overflow at some such sizes, which must not cost the finding.
        verdict = replace(verdict, device_lost=is_lost(runner.call.device))
    note = verdict.note
    if skipped := [place for place in seen.expected.results if not runner.is_compared(place)]:
        note = note or (
            f"{NOT_COMPARED} {', '.join(skipped)}: the reference does not fit whole, and that"
            f" result does not follow from a tile of {' and '.join(case.periods)}"
        )
    cost = verdict.cost + runner.relations.cost
    return replace(verdict, violations=tuple(violations), note=note, cost=cost)


def _is_by_value(violation: Violation) -> bool:
    return violation.kind == "value" or GATES[violation.gate].about_special_values


def _located(violation: Violation, runner: TiledRunner, run: Run) -> Violation:
    """Adds where the error is in the whole result, since the message gives a place in the tile."""
    worst, shape = run.worst.get(violation.place), runner.relations.shapes.get(violation.place)
    if not (worst and shape) or shape == runner.expected.results[violation.place].shape:
        return violation
    where = (
        f" (in one tile; in the whole {list(shape)}, at {list(worst.at)} expected"
        f" {worst.expected:.9g}, got {worst.actual:.9g})"
    )
    is_about_elements = _is_by_value(violation) or violation.gate == "MEM-02"
    return replace(violation, message=violation.message + where * is_about_elements)


def _second_opinion(runner: TiledRunner, first: Run, case: Case) -> tuple[TiledRunner, Run] | None:
    """Runs the reference in the kernel's place, in the case's own dtypes. None if it cannot."""
    target, device = runner.target, runner.call.device
    if any(operand.logical for _, operand in runner.call.operands()):
        return None  # It would have to get other tensors than the kernel.
    native = replace(target, kernel=target.reference)
    other = replace(runner, target=native, clock=Clock(), odd_shapes={})
    runner.clock.enter(Phase.OURS)
    try:
        with large_memory.failing_at_the_cap(device, memory_needs.wrap_zones(target, case, device)):
            run = other.run(first.conditions)
    except Unrunnable:
        return None
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) or is_lost(device):
            return None
        raise
    return None if run.error else (other, run)


def _wrong_shapes(runner: TiledRunner, reference: TiledRunner) -> list[Violation]:
    found = []
    for place, shape in runner.odd_shapes.items():
        if place not in reference.odd_shapes:
            wanted = runner.relations.shapes[place]
            message = f"{place} has shape {list(shape)}, expected {list(wanted)}"
            found.append(Violation("CMP-03", "shape", place, message))
    return found


def _agrees(place: str, seen: Observation, reference: Run) -> bool:
    """Whether the reference is nearer to the kernel than to the tile, in most wrong elements."""
    got, native = seen.run.results.get(place), reference.results.get(place)
    wrong = [each.wrong for each in seen.mismatches if each.place == place]
    if got is None or native is None or not wrong or native.shape != got.shape:
        return False
    got, native, want = got.double(), native.double(), seen.expected.results[place].double()
    is_alike = (native == got) | (native.isnan() & got.isnan())
    is_alike |= (native - got).abs() < (native - want).abs()
    return all(is_alike[where].double().mean() > 0.9 for where in wrong)
