"""Runs the reference in float64, forward and backward."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from fuzzkern.errors import HarnessError
from fuzzkern.harness.target import Function, Target
from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.memory import overlap
from fuzzkern.runtime.modes import Mode
from fuzzkern.runtime.reference.dead_results import note_live_results
from fuzzkern.runtime.reference.dispatch import Dispatch, is_machine_error
from fuzzkern.runtime.reference.evaluation import Evaluation, native_outputs
from fuzzkern.runtime.reference.generic import FunctionWatch, Listing, NotGeneric, OperatorWatch
from fuzzkern.runtime.reference.sums import SumMeter
from fuzzkern.runtime.reference.widening import REAL, Widening

Way = Literal["watching reads", "watching casts", "widened", "float64"]
_DTYPE_CACHE: weakref.WeakKeyDictionary[Target, dict[Any, list[torch.dtype | None]]]
_DTYPE_CACHE = weakref.WeakKeyDictionary()
_DTYPE_CACHE_SIZE = 1024
_SAME_LISTINGS: weakref.WeakKeyDictionary[Target, dict[Any, bool]] = weakref.WeakKeyDictionary()
_RELIST_EVERY = 32


@dataclass(frozen=True)
class Expected:
    """The reference's results for one call. With `reference=None` it is empty."""

    results: dict[str, torch.Tensor]
    """By place. A gradient that the reference leaves as None is zeros."""
    dtypes: dict[str, torch.dtype]
    outputs: dict[str, torch.Tensor | None]
    """By place. An upstream gradient belongs to a position in this order."""
    aliasing: frozenset[str]
    """Outputs that share memory with an input."""
    cost: float
    fused: bool = False
    """Whether it came from the fast reference."""
    widened: bool = False
    """Whether the reference depends on dtypes, so that it has to be run under a `Widening`."""
    longest_sum: int = 0
    """The most terms that its forward pass adds up in torch."""
    masks: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By place: true at the elements that are judged. Elsewhere `results` are zero."""
    scalars: frozenset[str] = frozenset()
    """Outputs that are Python numbers."""
    is_idle: bool = False
    """It returned no tensor and updated no input, so `results` are those inputs as they were."""
    optional: frozenset[str] = frozenset()
    """Outputs that the kernel need not return: they only give an `inplace` input a mask."""
    returned_inputs: Mapping[str, list[str]] = field(default_factory=dict)
    """For each input, the outputs that are that very tensor."""


def run_reference(target: Target, call: Call, allowance: float, fast: bool = False) -> Expected:
    """Raises `ReferenceRaised` if the reference does. `fast` allows a search's short cuts: the
    target's GPU form of it, and not widening one that has been seen to gain nothing by it.

    A reference that depends on dtypes is run again, widened. One that then raises may count on
    float64 inputs, and is given them.
    """
    if not target.has_reference:
        return Expected({}, {}, {}, frozenset(), 0.0)
    note_live_results(target, call, lambda probe: run_reference(target, probe, allowance, fast))
    call = call.logical
    fused = target.fast_reference if fast and call.device != "cpu" else None

    def attempt(way: Way) -> Expected:
        meter = SumMeter(call.device, allowance)
        return _attempt(target, call, way, meter, meter.__torch_dispatch__, fused)

    if fused:  # A fast reference sees to float64 itself.
        return attempt("float64")
    # A witness or a fast reference equals the reference on float64 inputs, so there `x.dtype` is
    # float64 for all three.
    in_float64 = target.witness or target.fast_reference or _dtypes(call) <= {torch.float64}
    refusal = None
    try:
        reads_matter = not in_float64 and not (fast and _only_passes_dtypes_on(target, call))
        return attempt("watching reads" if reads_matter else "watching casts")
    except NotGeneric:
        pass
    except ReferenceRaised as error:
        if error.__cause__ and is_machine_error(error.__cause__):
            raise
        refusal = error
    try:
        expected = attempt("widened")
    except ReferenceRaised as error:
        if refusal:
            raise
        refusal = error
    else:
        if fast and not in_float64:
            _compare_listings(target, call, allowance)
        return expected
    try:
        return attempt("float64")
    except ReferenceRaised:
        raise refusal from refusal.__cause__


def _dtypes(call: Call) -> set[torch.dtype]:
    return {operand.dtype for _, operand in call.operands()} & REAL.keys()


def _signature(call: Call) -> tuple[Any, ...]:
    return tuple(_dtype_class(argument) for argument in call.arguments.values())


def _only_passes_dtypes_on(target: Target, call: Call) -> bool:
    """Whether the listings agreed for these dtypes and options. They are compared anew at times,
    since a reference may branch on a size."""
    known = _SAME_LISTINGS.get(target, {})
    is_due = call.seed % _RELIST_EVERY == 0 and _sized_signature(call) not in known
    return bool(known.get(_signature(call))) and not is_due


def _sized_signature(call: Call) -> tuple[Any, ...]:
    return _signature(call), *(operand.values.shape for _, operand in call.operands())


def _compare_listings(target: Target, call: Call, allowance: float) -> None:
    known, key = _SAME_LISTINGS.setdefault(target, {}), _signature(call)
    if known.get(key) is False or len(_dtypes(call)) > 1:
        return
    if key not in known and len(known) >= _DTYPE_CACHE_SIZE:
        return
    listings, forward = [], replace(call, grad=())
    try:
        for way in ("watching casts", "widened"):
            meter = SumMeter(call.device, allowance)
            listings.append(listing := Listing(meter.__torch_dispatch__))
            _attempt(target, forward, way, meter, listing)
    except (NotGeneric, ReferenceRaised):
        known[key] = False
    else:
        known[key] = listings[0].entries == listings[1].entries
        if not call.seed and len(known) < _DTYPE_CACHE_SIZE // 2:  # As in every case of an audit.
            known[_sized_signature(call)] = True


def _attempt(
    target: Target,
    call: Call,
    way: Way,
    meter: SumMeter,
    run: Dispatch,
    fused: Function | None = None,
) -> Expected:
    """One run, whose operators reach `meter` through `run`."""
    mode: Mode = meter
    watch = None
    if way == "widened":
        mode = Widening(run)
    elif way != "float64":
        reads = way == "watching reads"
        mode, watch = OperatorWatch(run, reads and len(_dtypes(call)) > 1), FunctionWatch(reads)
    evaluation = Evaluation(target, call, mode)
    results = evaluation.forward(fused or target.reference, watch)
    if not results:
        raise HarnessError(
            f"{target.file}:{target.line}: the reference returns no tensor and updates no input"
            " that is listed in `inplace`, so there is nothing to compare"
        )
    outputs, longest_sum = evaluation.outputs, meter.longest
    dtypes = {
        place: dtype
        for place, dtype in zip(outputs, _output_dtypes(target, call, evaluation), strict=True)
        if dtype is not None
    }
    if isinstance(mode, OperatorWatch):
        mode.mixed = False  # Autograd's own writes are no casts.
    results |= evaluation.backward(dtypes)
    for name, operand in call.operands():
        dtypes[places.gradient(name)] = dtypes[places.updated(name)] = operand.dtype
    inputs = evaluation.tensors.values()
    aliasing = frozenset(
        place
        for place, output in outputs.items()
        if output is not None and any(overlap(output, given) for given in inputs)
    )
    return Expected(
        results,
        dtypes,
        outputs,
        aliasing,
        meter.cost,
        fused=fused is not None,
        widened=way == "widened",
        longest_sum=longest_sum,
        masks=evaluation.masks,
        is_idle=evaluation.is_idle,
        scalars=frozenset(evaluation.scalars),
        optional=frozenset(evaluation.optional),
        returned_inputs={
            name: [place for place, output in outputs.items() if output is given]
            for name, given in evaluation.tensors.items()
        },
    )


def declared_dtypes(target: Target, call: Call, count: int) -> list[torch.dtype | None]:
    """What `out_dtype` says of each of so many outputs. With `steps`, it lists one step's."""
    declared = target.out_dtype
    steps = call.arguments[target.steps.dim] if target.steps else 1
    stated = declared * steps if isinstance(declared, tuple) else (declared,) * count
    if len(stated) != count:
        raise HarnessError(
            f"{target.file}:{target.line}: out_dtype lists {len(stated) // steps} dtypes, but the"
            f" {'reference' if target.has_reference else 'kernel'} returns {count // steps} outputs"
        )
    names = (call.dtype if name == "dtype" else name for name in stated)
    return [getattr(torch, name) if name else None for name in names]


def _output_dtypes(target: Target, call: Call, evaluation: Evaluation) -> list[torch.dtype | None]:
    outputs = list(evaluation.outputs.values())
    stated = declared_dtypes(target, call, len(outputs))
    natural = [out if out is None else out.dtype for out in outputs]
    if None in stated and (evaluation.left_torch or not evaluation.widening):
        natural = _natural_dtypes(target, call, outputs)
    # A Python float has no dtype to show its precision, so it is held to the working dtype's.
    natural = [
        getattr(torch, call.dtype) if place in evaluation.scalars and dtype in REAL else dtype
        for place, dtype in zip(evaluation.outputs, natural, strict=True)
    ]
    return [declared or dtype for declared, dtype in zip(stated, natural, strict=True)]


def _natural_dtypes(
    target: Target, call: Call, outputs: Sequence[torch.Tensor | None]
) -> list[torch.dtype | None]:
    """What the reference returns for the case's own dtypes. Only a new combination runs it."""
    key = (
        *_signature(call),
        *(out is not None and (out.dtype, out.dim(), out.numel() == 0) for out in outputs),
    )
    known = _DTYPE_CACHE.setdefault(target, {})
    if key not in known:
        if len(known) >= _DTYPE_CACHE_SIZE:
            known.clear()
        try:
            native = list(native_outputs(target, call, target.reference).values())
        except ReferenceRaised:  # Some operators have no half version.
            native = []
        if [out is None for out in native] != [out is None for out in outputs]:
            working = {torch.float64: getattr(torch, call.dtype)}
            return [out if out is None else working.get(out.dtype, out.dtype) for out in outputs]
        known[key] = [out if out is None else out.dtype for out in native]
    return known[key]


def _dtype_class(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return argument.dtype, argument.values.numel() == 0
    if type(argument) in (list, tuple):
        return tuple(map(_dtype_class, argument))
    return (float, argument == 0) if isinstance(argument, float) else repr(argument)
