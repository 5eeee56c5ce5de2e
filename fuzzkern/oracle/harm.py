"""Measures the `Harm` of each violation in a call. A call that passes is never measured."""

from __future__ import annotations

import dis
import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import get_args

import torch

from fuzzkern.harness.loading import is_user_code
from fuzzkern.model import places
from fuzzkern.model.dtypes import FLOATS, is_float8, is_narrow
from fuzzkern.model.harm import Harm, NonFinite
from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.call_checks import Observation
from fuzzkern.oracle.elements import Mismatch
from fuzzkern.runtime.kernel import Run

_LARGEST = 2.0**32
"""Its fourth power overflows float32, and gradients of norms and activations form such powers."""
_SMALLEST_TENSOR, _SMALLEST_ELEMENT = 2.0**-41, 2.0**-63
"""The cube of the first underflows, and the square of the second."""
_MOST_OCTAVES = 120
"""Of the square of one input's size times two others'. float32 spans 127 each way."""
_WELL_OUTSIDE, _WELL_OUTSIDE_IF_NARROW = 16.0, 1.5
"""Budgets. A narrow format's budget is mostly its ulp, which is exact; a witness only estimates."""
_SENTINEL = -1e4
"""A number below this stands in for -inf."""
_ZERO = 2.0**-44
"""What float64 rounding leaves of a result that should be zero."""
_MOST = 1e30
"""SQLite's JSON has no infinity."""
_REFUSALS = (AssertionError, ValueError, TypeError, NotImplementedError)
"""Not RuntimeError, which launchers also raise to report a failed launch."""
_CHECKING_FUNCTIONS = ("_check_with", "_assert")
"""Where `torch._check` and `torch._assert` raise."""
_ORDER: tuple[NonFinite, ...] = get_args(NonFinite)

Judge = Callable[[Run], Sequence[Mismatch]]


def measured(
    seen: Observation, violations: Iterable[Violation], judge: Judge
) -> tuple[Violation, ...]:
    """Returns the violations with their harm. `judge` compares another run with the reference."""
    if seen.run.device_lost:
        return tuple(violations)
    of_pass: dict[bool, Harm] = {}
    found = []
    for violation in violations:
        try:
            if violation.backward not in of_pass:
                of_pass[violation.backward] = _of_pass(seen, violation.backward)
            harm = _of_violation(seen, violation, of_pass[violation.backward], judge)
        except (torch.OutOfMemoryError, MemoryError):  # Unmeasured, it is taken at its worst.
            harm = None
        found.append(replace(violation, harm=harm))
    return tuple(found)


def scales(seen: Observation) -> dict[str, tuple[float, NonFinite]]:
    """For each of the reference's results: its largest finite size, and what else it holds."""
    return {
        place: (min(_largest(want), _MOST), _nonfinite([_as_stored(seen, place)]))
        for place, want in seen.expected.results.items()
    }


def _of_pass(seen: Observation, backward: bool) -> Harm:
    """What its violations share. The `scale` is that of the inputs, multiplied together."""
    given = [operand for _, operand in seen.call.logical.operands()]
    given += seen.call.gradients.values() if backward else ()
    inputs = [x.values for x in given if x.values.is_floating_point() and x.values.numel()]
    wanted = [place for place in seen.expected.results if backward or not places.is_gradient(place)]
    results = (
        got for place, got in seen.run.results.items() if backward or not places.is_gradient(place)
    )
    spans = _spans(inputs)
    return Harm(
        inputs=_nonfinite(inputs),
        reference=_nonfinite(_as_stored(seen, place) for place in wanted),
        kernel=_nonfinite(got for got in results if got is not None),
        is_extreme=_is_extreme(spans),
        scale=min(math.prod(min(top, _MOST) for _, top in spans), _MOST),
        has_budget=bool(seen.expected.results),
    )


def _of_violation(seen: Observation, violation: Violation, harm: Harm, judge: Judge) -> Harm:
    if violation.kind == "exception" and seen.run.error:
        return replace(harm, is_refusal=_is_refusal(seen.run.error))
    if violation.kind in ("repeat", "order") and seen.repeats:
        changes = [_change(seen, place, harm, judge) for place in seen.repeats.differing]
        return max(changes, key=lambda each: each.error / (each.scale or 1), default=harm)
    for wrong in seen.mismatches:
        if (wrong.place, wrong.kind) == (violation.place, violation.kind):
            return _of_mismatch(seen, wrong, harm)
    return harm


def _of_mismatch(seen: Observation, wrong: Mismatch, harm: Harm) -> Harm:
    result = seen.run.results[wrong.place]
    assert result is not None
    got, want = result.double(), seen.expected.results[wrong.place].double()
    roundoff = _roundoff(seen, result)
    gap = (got - want).abs().masked_fill(~_well_outside(wrong, roundoff), 0)
    return replace(
        harm,
        error=min(_largest(gap), _MOST),
        scale=_scale(want, harm.scale),
        roundoff=roundoff,
        wrong=wrong.count,
        total=wrong.total,
        unmasks=bool((wrong.wrong & want.isneginf() & got.isfinite() & (got > _SENTINEL)).any()),
    )


def _change(seen: Observation, place: str, harm: Harm, judge: Judge) -> Harm:
    """How far two calls' results are apart, where the difference takes one out of its budget."""
    assert seen.repeats is not None
    first, second = seen.run.results[place], seen.repeats.other.results.get(place)
    if first is None or second is None or first.shape != second.shape:
        return replace(harm, error=_MOST)
    a, b, roundoff = first.double(), second.double(), _roundoff(seen, first)
    want = seen.expected.results.get(place, a).double() if harm.has_budget else a
    same = (a == b) | (a.isnan() & b.isnan()) | ~want.isfinite()
    change = (a - b).abs().nan_to_num(_MOST, _MOST).masked_fill(same, 0)
    scale = _scale(want, harm.scale)
    # A change of a few ulps is not worth the witnesses that a second comparison takes.
    if harm.has_budget and _largest(change) > 2 * roundoff * scale + scale * 2.0**-12:
        outside = torch.zeros_like(same)
        for got, mismatches in ((a, seen.mismatches), (b, judge(seen.repeats.other))):
            by_chance = change * 10 >= (got - want).abs().nan_to_num(_MOST, _MOST)
            for wrong in (each for each in mismatches if each.place == place):
                outside |= _well_outside(wrong, roundoff) & by_chance
        error = _largest(change.masked_fill(~outside, 0))
    else:
        error = 0.0 if harm.has_budget else _largest(change)
    count, error = int((~same).sum()), min(error, _MOST)
    return replace(harm, error=error, scale=scale, roundoff=roundoff, wrong=count, total=a.numel())


def _well_outside(wrong: Mismatch, roundoff: float) -> torch.Tensor:
    is_wide = 0 < roundoff <= FLOATS["float32"].roundoff
    return wrong.wrong & (wrong.ratios >= (_WELL_OUTSIDE if is_wide else _WELL_OUTSIDE_IF_NARROW))


def _roundoff(seen: Observation, result: torch.Tensor) -> float:
    if (limits := FLOATS.get(str(result.dtype).removeprefix("torch."))) is None:
        return 0.0
    dtype = seen.call.dtype
    is_half = is_narrow(dtype) and not is_float8(dtype)
    return max(limits.roundoff, FLOATS[dtype].roundoff if is_half else 0)


def _as_stored(seen: Observation, place: str) -> torch.Tensor:
    """The reference's result, with Inf for each finite element that its dtype cannot hold."""
    want, dtype = seen.expected.results[place].double(), seen.expected.dtypes.get(place)
    if (limits := FLOATS.get(str(dtype).removeprefix("torch."))) is None:
        return want
    overflows = want.isfinite() & (want.abs() > limits.largest * (1 + limits.roundoff / 2))
    return want.masked_fill(overflows, math.inf)


def _nonfinite(tensors: Iterable[torch.Tensor]) -> NonFinite:
    each = (tensor.double() for tensor in tensors)
    held = [torch.stack([x.isneginf().any(), x.isposinf().any(), x.isnan().any()]) for x in each]
    # A reference may leave a result on the host.
    flags = torch.stack([x.to(held[0].device) for x in held]).any(0).tolist() if held else []
    return _ORDER[max((at for at, flag in enumerate(flags, 1) if flag), default=0)]


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.double().abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def _scale(want: torch.Tensor, of_inputs: float) -> float:
    """A result that is zero throughout has no scale of its own, so it takes the inputs'."""
    largest = min(_largest(want), _MOST)
    return largest if largest > _ZERO * min(of_inputs, 1) else of_inputs


def _spans(inputs: Sequence[torch.Tensor]) -> list[list[float]]:
    """The least and the greatest finite size, zero aside, of each input that has any."""
    ends = []
    for values in inputs:
        sizes = values.double().abs().nan_to_num(0, 0)
        ends.append(torch.stack([sizes.masked_fill(sizes == 0, math.inf).min(), sizes.max()]))
    return [span for span in (torch.stack(ends).tolist() if ends else ()) if span[1]]


def _is_extreme(spans: Sequence[Sequence[float]]) -> bool:
    if any(low < _SMALLEST_ELEMENT or not _SMALLEST_TENSOR < top < _LARGEST for low, top in spans):
        return True
    octaves = sorted((abs(math.log2(top)) for _, top in spans), reverse=True)
    return sum([*octaves[:1], *octaves[:3]]) > _MOST_OCTAVES


def _is_refusal(error: BaseException) -> bool:
    """Whether the user's code raised it on purpose: by `assert`, `raise` or `torch._check`."""
    if type(error).__name__ == "CompileTimeAssertionFailure":  # Of `tl.static_assert`.
        return True
    frames, last = list(traceback.walk_tb(error.__traceback__)), error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    if code.co_name in _CHECKING_FUNCTIONS:
        return any(is_user_code(frame.f_code.co_filename) for frame, _ in frames[-3:])
    is_raised_here = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised_here and isinstance(error, _REFUSALS) and is_user_code(code.co_filename)
