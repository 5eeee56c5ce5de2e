"""Applies every gate to a call, and holds the checks on its results. No check runs a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from fuzzkern.model import gates as catalogue
from fuzzkern.model import places
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle import call_checks
from fuzzkern.oracle.call_checks import Observation, Violations
from fuzzkern.oracle.elements import Mismatch
from fuzzkern.runtime.kernel import is_plain
from fuzzkern.runtime.reference.dispatch import is_out_of_memory

__all__ = ["Observation", "is_out_of_memory", "violations"]
_EXC_01 = {
    "swallowed": "is finite where the reference is not",
    "minted": "is not finite, though the inputs and the reference are",
    "spread": "is reached by a NaN or Inf input that the reference keeps out",
    "class": "has another kind of NaN or Inf than the reference",
}


def cmp_03_shapes(seen: Observation) -> Violations:
    got, want = seen.run.outputs, seen.expected.outputs
    if not got and seen.run.error:
        return
    if [out is None for out in got] != [out is None for out in want]:
        counts = (sum(out is not None for out in outputs) for outputs in (got, want))
        message = "the kernel returns {} tensors where the reference returns {}".format(*counts)
        yield Violation("CMP-03", "count", "", message)
    for place, output, wanted in _outputs(seen):
        if isinstance(output, torch.Tensor) and output.shape != wanted.shape:
            message = f"{place} has shape {list(output.shape)}, expected {list(wanted.shape)}"
            yield Violation("CMP-03", "shape", place, message)


def res_01_plain_outputs(seen: Observation) -> Violations:
    for place, output, _ in _outputs(seen):
        if isinstance(output, torch.Tensor) and output.device != torch.device(seen.call.device):
            message = f"{place} is on {output.device}, the inputs on {seen.call.device}"
            yield Violation("RES-01", "device", place, message)
        elif not is_plain(output, seen.call.device):
            message = f"{place} is a {type(output).__name__}, not a plain dense tensor"
            yield Violation("RES-01", "type", place, message)


def prc_01_dtypes(seen: Observation) -> Violations:
    for place, output, _ in _outputs(seen):
        if isinstance(output, torch.Tensor) and output.dtype != seen.expected.dtypes[place]:
            message = f"{place} is {output.dtype}, expected {seen.expected.dtypes[place]}"
            yield Violation("PRC-01", "dtype", place, message)


def cmp_02_gradients_exist(seen: Observation) -> Violations:
    for place, gradient in seen.run.results.items():
        # None is how autograd says zero.
        if gradient is None and seen.expected.results[place].nan_to_num(0).any():
            yield Violation("CMP-02", "missing", place, f"the {place} is None")


def exc_01_nonfinite(seen: Observation) -> Violations:
    for wrong in _unexplained(seen):
        if wrong.kind in _EXC_01:
            message = f"{wrong.place} {_EXC_01[wrong.kind]}: {_elements(wrong)}"
            yield Violation("EXC-01", wrong.kind, wrong.place, message)


def exc_02_subnormals(seen: Observation) -> Violations:
    for wrong in _unexplained(seen):
        if wrong.kind == "flushed":
            verb = "flushes" if wrong.actual == 0 else "keeps"
            message = f"{wrong.place} {verb} subnormals, unlike the reference: {_elements(wrong)}"
            yield Violation("EXC-02", "flushed", wrong.place, message)


def cmp_01_values(seen: Observation) -> Violations:
    """Triage moves these to CMP-03, ORD-01, ORD-03, PRC-01, PRC-02 or LAY-01, by their cause."""
    for wrong in _unexplained(seen):
        if wrong.kind == "value":
            gate = "CMP-02" if places.is_gradient(wrong.place) else "CMP-01"
            message = f"{wrong.place} is wrong: {_elements(wrong)}, budget {wrong.budget:.2g}"
            yield Violation(
                gate, "value", wrong.place, message, ratio=wrong.ratio, drift=wrong.drift
            )


CHECKS: tuple[Callable[[Observation], Violations], ...] = (
    call_checks.res_02_resources,
    call_checks.mem_01_bounds,
    call_checks.run_01_promises,
    call_checks.run_01_exceptions,
    call_checks.mem_02_initialised,
    call_checks.mem_03_unchanged,
    call_checks.ord_02_independence,
    lambda seen: iter(seen.tuning),
    res_01_plain_outputs,
    cmp_03_shapes,
    prc_01_dtypes,
    cmp_02_gradients_exist,
    exc_01_nonfinite,
    exc_02_subnormals,
    cmp_01_values,
)
"""The built-in checks. A cause comes before its consequences, which is the order of reporting."""


def violations(seen: Observation) -> list[Violation]:
    """What every gate finds in a call, waived or not."""
    registered = (gate.check for gate in catalogue.GATES.values() if gate.check)
    return [violation for check in (*CHECKS, *registered) for violation in check(seen)]


def _outputs(seen: Observation) -> Iterator[tuple[str, object, torch.Tensor]]:
    if len(seen.run.outputs) == len(seen.expected.outputs):
        for position, pair in enumerate(zip(seen.run.outputs, seen.expected.outputs, strict=True)):
            if pair[0] is not None and pair[1] is not None:
                yield places.output(position), pair[0], pair[1]


def _unexplained(seen: Observation) -> Iterator[Mismatch]:
    """The mismatches that are not merely the consequence of another violation."""
    repeats, waive = seen.repeats, seen.target.waive
    causes = (*call_checks.mem_01_bounds(seen), *call_checks.mem_02_initialised(seen))
    strays = [cause for cause in causes if cause.gate == "MEM-01" and not cause.waiver(waive)]
    if any(not stray.backward for stray in strays) or call_checks.overwrote_a_reread_input(seen):
        return
    # A backward pass that reads an input which the forward pass overwrote is bound to be wrong.
    spoiled = any(
        v.kind == "input" and not v.waiver(waive) for v in call_checks.mem_03_unchanged(seen)
    )
    for wrong in seen.mismatches:
        if places.is_gradient(wrong.place) and (spoiled or strays):
            continue
        if repeats and wrong.place in repeats.differing:
            other = repeats.other.results.get(wrong.place)
            moved = other is None or not _is_near(float(other[wrong.index]), wrong)
            if moved and not any(
                v.waiver(waive) for v in (*causes, *call_checks.ord_02_independence(seen))
            ):
                continue
        yield wrong


def _is_near(repeated: float, wrong: Mismatch) -> bool:
    """Whether a repeat was wrong in the same way, give or take the last bits."""
    if wrong.kind != "value":
        return repr(repeated) == repr(wrong.actual)
    return abs(repeated - wrong.actual) <= min(
        abs(wrong.actual - wrong.expected) / 10, wrong.budget
    )


def _elements(wrong: Mismatch) -> str:
    return (
        f"{wrong.count} of {wrong.total} elements; at {list(wrong.index)} expected"
        f" {wrong.expected:.9g}, got {wrong.actual:.9g}"
    )
