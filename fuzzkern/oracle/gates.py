"""The gates. Each is a function from an observation to violations, and runs nothing itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from fuzzkern.harness.loading import describe, user_frame
from fuzzkern.harness.target import Target
from fuzzkern.model import gates as catalogue
from fuzzkern.model import places
from fuzzkern.model.trace import Breach, Withheld
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.elements import Mismatch
from fuzzkern.runtime.call import Call
from fuzzkern.runtime.kernel import Run, is_plain
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.reference.expected import Expected
from fuzzkern.runtime.repeats import Repeats, unequal

_EXC_01 = {
    "swallowed": "is finite where the reference is not",
    "minted": "is not finite, though the inputs and the reference are",
    "spread": "is reached by a NaN or Inf input that the reference keeps out",
    "class": "has another kind of NaN or Inf than the reference",
}
_FALSE_PROMISES = {
    "assume": "tells tl.assume what is false",
    "device_assert": "fails an assertion",
    "multiple_of": "gives tl.multiple_of a value that is no such multiple",
    "max_contiguous": "gives tl.max_contiguous values that are not contiguous",
    "max_constancy": "gives tl.max_constancy values that are not constant",
}


@dataclass(frozen=True)
class Observation:
    target: Target
    call: Call
    expected: Expected
    run: Run
    mismatches: tuple[Mismatch, ...] = ()
    repeats: Repeats | None = None
    stale: str | None = None
    """An output that stayed as it was when its inputs were given new values."""
    tuning: tuple[Violation, ...] = ()
    """What went wrong when the call was made again with the autotuner in another state."""


Violations = Iterator[Violation]


def res_02_resources(seen: Observation) -> Violations:
    if over := seen.run.trace.overrun:
        message = (
            f"{over.kernel} needs {over.required} for {over.resource}; the limit is {over.limit}"
        )
        yield Violation("RES-02", over.resource, over.kernel, message, site=over.kernel)


def run_01_exceptions(seen: Observation) -> Violations:
    error = seen.run.error
    # An exception that follows a suppressed access is that access's doing.
    if error is None or seen.run.trace.overrun or seen.run.trace.strayed(seen.target.waive):
        return
    if _refused_write(error) or isinstance(error, Withheld):
        return
    if seen.run.trace.false_promise and "device-side assert triggered" in str(error):
        if not any(v.waiver(seen.target.waive) for v in run_01_promises(seen)):
            return
    if isinstance(error, Breach) and not seen.run.device_lost:
        yield Violation(error.gate, error.kind, "", str(error))
        return
    text = f"{type(error).__name__}: {error}".strip()[:2000]
    if seen.run.device_lost:  # It surfaces at some later operator, so the traceback says nothing.
        message, trace = text.splitlines()[0], seen.run.trace
        if fault := trace.fault:
            config = trace.configs.get(fault.kernel)
            message += f", in {fault.kernel}" + (f" with {config}" if config else "")
        yield Violation("RUN-01", "device", "", message, location=fault.location if fault else "")
        return
    kind = "exit" if isinstance(error, SystemExit) else "exception"
    frame = user_frame(error)
    where = f"{Path(frame.filename).name} {frame.name} {frame.line}" if frame else _abstract(text)
    location = f"{frame.filename}:{frame.lineno}" if frame else ""
    site = f"{type(error).__name__} {where}"
    yield Violation(
        "RUN-01", "memory" if is_out_of_memory(error) else kind, "", text, site, location
    )


def run_01_promises(seen: Observation) -> Violations:
    false = seen.run.trace.false_promise
    # What a suppressed load reads is made up, and proves nothing false.
    if false is None or seen.run.trace.strayed(seen.target.waive):
        return
    where = false.site
    message = (
        f"{false.kernel} {_FALSE_PROMISES[false.builtin]}, in program {false.program}:"
        f" {where.source}"
    )
    site, location = f"{false.kernel} {where.source}", f"{where.file}:{where.line}"
    yield Violation("RUN-01", false.kind, "", message, site, location)


def ord_02_autotuning(seen: Observation) -> Violations:
    yield from seen.tuning


def mem_01_bounds(seen: Observation) -> Violations:
    if bad := seen.run.trace.bad_access:
        message = (
            f"{bad.kernel} {bad.access}s outside {bad.tensor}, at element offset {bad.offset},"
            f" in program {bad.program}: {bad.source}"
        )
        site, location = f"{bad.kernel} {bad.source}", f"{bad.file}:{bad.line}"
        yield Violation(
            "MEM-01",
            bad.access,
            bad.tensor,
            message,
            site,
            location,
            backward=seen.run.forward_sound,
        )
    elif damage := next((d for d in seen.run.damage if not d.inside), None):
        message = f"memory outside {damage.tensor} was written, {damage.where}"
        yield Violation("MEM-01", "write", damage.tensor, message)
    elif seen.repeats and seen.repeats.cause == "guard_poison":
        place = seen.repeats.differing[0]
        message = f"{place} depends on memory outside the tensors: {_difference(seen, place)}"
        yield Violation("MEM-01", "read", place, message)


def mem_02_initialised(seen: Observation) -> Violations:
    if not seen.repeats or seen.repeats.cause != "fresh_poison":
        return
    for place in seen.repeats.differing:
        if _holds_poison(seen.run, place) and _holds_poison(seen.repeats.other, place):
            kind, message = "unwritten", f"{place} is partly left unwritten"
        else:
            kind, message = "uninitialised", f"{place} depends on uninitialised memory"
        yield Violation("MEM-02", kind, place, f"{message}: {_difference(seen, place)}")


def mem_03_unchanged(seen: Observation) -> Violations:
    if seen.run.error and _refused_write(seen.run.error):
        broadcast = any(0 in own.strides for own in seen.call.gradients.values())
        on_upstream = seen.run.forward_sound and broadcast and "memory" in str(seen.run.error)
        message = f"torch stopped a write to an argument: {describe(seen.run.error, 'autograd')}"
        yield Violation("MEM-03", "upstream" if on_upstream else "input", "", message)
    for damage in seen.run.damage:
        if damage.inside and not seen.target.may_overwrite(damage.tensor):
            kind = "input" if damage.tensor in seen.target.inputs else "upstream"
            what = "input" if kind == "input" else "gradient"
            message = f"the {what} {damage.tensor} was overwritten: {damage.where}"
            yield Violation("MEM-03", kind, damage.tensor, message)


def ord_02_independence(seen: Observation) -> Violations:
    overwritten = {damage.tensor for damage in seen.run.damage}
    for place, name in seen.run.aliases.items():
        allowed = seen.target.may_overwrite(name) or place in seen.expected.aliasing
        # Computing in place and returning the input is one mistake, which MEM-03 reports.
        if not allowed and name not in overwritten:
            yield Violation("ORD-02", "alias", place, f"{place} shares memory with {name}", "input")
    if _self_inflicted(seen):
        return
    if seen.stale:
        message = (
            f"{seen.stale} still reflects old values after new ones were put in the same tensor"
        )
        yield Violation("ORD-02", "stale", seen.stale, message)
    elif seen.repeats and (reused := seen.repeats.reused):
        yield Violation("ORD-02", "alias", reused, f"{reused} shares memory with an earlier call's")
    elif seen.repeats and seen.repeats.cause in ("chance", "reverse"):
        place = seen.repeats.differing[0]
        # On a GPU the order of atomic additions changes from call to call.
        by_order = seen.repeats.cause == "reverse" and not seen.run.trace.atomic_sums
        how = "with the order of programs" if seen.repeats.cause == "reverse" else "between calls"
        message = f"{place} changes {how}: {_difference(seen, place)}"
        yield Violation("ORD-02", "order" if by_order else "repeat", place, message)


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


def registered_checks(seen: Observation) -> Violations:
    """The checks of the gates that were added with `register`."""
    for gate in catalogue.GATES.values():
        if gate.check:
            yield from gate.check(seen)


GATES: tuple[Callable[[Observation], Violations], ...] = (
    res_02_resources,
    mem_01_bounds,
    run_01_promises,
    run_01_exceptions,
    mem_02_initialised,
    mem_03_unchanged,
    ord_02_independence,
    ord_02_autotuning,
    res_01_plain_outputs,
    cmp_03_shapes,
    prc_01_dtypes,
    cmp_02_gradients_exist,
    exc_01_nonfinite,
    exc_02_subnormals,
    cmp_01_values,
    registered_checks,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def _outputs(seen: Observation) -> Iterator[tuple[str, object, torch.Tensor]]:
    if len(seen.run.outputs) == len(seen.expected.outputs):
        for position, pair in enumerate(zip(seen.run.outputs, seen.expected.outputs, strict=True)):
            if pair[0] is not None and pair[1] is not None:
                yield places.output(position), pair[0], pair[1]


def _unexplained(seen: Observation) -> Iterator[Mismatch]:
    """The mismatches that are not merely the consequence of another violation."""
    repeats, waive = seen.repeats, seen.target.waive
    causes = (*mem_01_bounds(seen), *mem_02_initialised(seen))
    strays = [cause for cause in causes if cause.gate == "MEM-01" and not cause.waiver(waive)]
    if any(not stray.backward for stray in strays) or _self_inflicted(seen):
        return
    # A backward pass that reads an input which the forward pass overwrote is bound to be wrong.
    spoiled = any(v.kind == "input" and not v.waiver(waive) for v in mem_03_unchanged(seen))
    for wrong in seen.mismatches:
        if places.is_gradient(wrong.place) and (spoiled or strays):
            continue
        if repeats and wrong.place in repeats.differing:
            other = repeats.other.results.get(wrong.place)
            moved = other is None or not _is_near(float(other[wrong.index]), wrong)
            if moved and not any(v.waiver(waive) for v in (*causes, *ord_02_independence(seen))):
                continue
        yield wrong


def _self_inflicted(seen: Observation) -> bool:
    """The kernel wrote to an input whose elements it reads more than once."""
    arguments = list(seen.call.arguments.values())
    for name in (violation.place for violation in mem_03_unchanged(seen)):
        if name in seen.run.inputs and 0 in seen.run.inputs[name].region.strides:
            return True
        if name in seen.call.arguments and arguments.count(seen.call.arguments[name]) > 1:
            return True
    return False


def _refused_write(error: BaseException) -> bool:
    """torch raises, instead of letting MEM-03 see it, on writing to a leaf or a broadcast."""
    refusals = ("leaf Variable that requires grad", "refers to a single memory location")
    return isinstance(error, RuntimeError) and any(text in str(error) for text in refusals)


def _is_near(repeated: float, wrong: Mismatch) -> bool:
    """Whether a repeat was wrong in the same way, give or take the last bits."""
    if wrong.kind != "value":
        return repr(repeated) == repr(wrong.actual)
    return abs(repeated - wrong.actual) <= min(
        abs(wrong.actual - wrong.expected) / 10, wrong.budget
    )


def _holds_poison(run: Run, place: str) -> bool:
    result = run.results.get(place)
    if result is None:
        return False
    as_bytes = bits(result).contiguous().view(-1).view(torch.uint8).view(-1, result.element_size())
    return bool((as_bytes == run.conditions.fresh_poison).all(-1).any())


def _difference(seen: Observation, place: str) -> str:
    assert seen.repeats is not None
    first, second = seen.run.results[place], seen.repeats.other.results.get(place)
    if (
        first is None
        or second is None
        or (first.shape, first.dtype) != (second.shape, second.dtype)
    ):
        return "it has another form"
    where = unequal(first, second).nonzero()
    index = tuple(where[0].tolist())
    return (
        f"{len(where)} of {first.numel()} elements; at {list(index)} it was"
        f" {float(first[index]):.9g} and then {float(second[index]):.9g}"
    )


def _elements(wrong: Mismatch) -> str:
    return (
        f"{wrong.count} of {wrong.total} elements; at {list(wrong.index)} expected"
        f" {wrong.expected:.9g}, got {wrong.actual:.9g}"
    )


def _abstract(text: str) -> str:
    """An error's first line without its sizes and addresses."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", text.splitlines()[0])[:120]
