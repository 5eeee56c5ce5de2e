"""Runs the reference in float64, forward and backward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.execution import places
from fuzzkern.execution.blame import ReferenceRaised
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.memory import overlap
from fuzzkern.execution.modes import Meter
from fuzzkern.spec.loading import describe
from fuzzkern.spec.target import Function, Target

_DTYPE_CACHE: weakref.WeakKeyDictionary[Target, dict[Any, list[torch.dtype | None]]]
_DTYPE_CACHE = weakref.WeakKeyDictionary()
_DTYPE_CACHE_SIZE = 1024


@dataclass(frozen=True)
class Expected:
    results: dict[str, torch.Tensor]
    """By place. A gradient that the reference leaves as None is zeros."""
    dtypes: dict[str, torch.dtype]
    outputs: list[torch.Tensor | None]
    aliasing: frozenset[str]
    """Outputs that share memory with an input."""
    cost: float
    fused: bool = False
    """It came from the fast reference."""


class Evaluation:
    """One run of a reference or witness function on float64 copies of a call's inputs."""

    def __init__(self, target: Target, call: Call) -> None:
        self._target, self._call = target, call
        self._leaves: dict[str, torch.Tensor] = {}
        self.arguments = call.bind(self._copy)
        self.outputs: list[torch.Tensor | None] = []

    def _copy(self, name: str, operand: Operand) -> torch.Tensor:
        values = operand.values
        dtype = torch.float64 if values.is_floating_point() else values.dtype
        copy = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        if name not in self._call.grad:
            return copy
        self._leaves[name] = copy.requires_grad_()
        return copy.clone() if name in self._target.inplace else copy

    def forward(self, function: Function) -> dict[str, torch.Tensor]:
        overwritable = {n: t for n, t in self.arguments.items() if n in self._target.inplace}
        versions = {n: t._version for n, t in overwritable.items() if isinstance(t, torch.Tensor)}
        with users_code(self._target):
            returned = function(**self.arguments)
        self.outputs = places.outputs_of(returned)
        if not all(out is None or isinstance(out, torch.Tensor) for out in self.outputs):
            raise HarnessError(
                f"{self._target.file}:{self._target.line}: the reference must return a tensor or a"
                f" tuple of tensors, not {', '.join(type(out).__name__ for out in self.outputs)}"
            )
        results = {
            places.output(i): t.detach() for i, t in enumerate(self.outputs) if t is not None
        }
        updated = (
            name for name, version in versions.items() if overwritable[name]._version > version
        )
        return results | {places.updated(name): overwritable[name].detach() for name in updated}

    def backward(
        self,
        dtypes: dict[str, torch.dtype],
        context: Callable[[], Any] = contextlib.nullcontext,
    ) -> dict[str, torch.Tensor]:
        outputs, gradients = [], []
        for position, output in enumerate(self.outputs):
            if self._leaves and output is not None and output.requires_grad:
                dtype = dtypes[places.output(position)]
                if upstream := self._call.gradient(position, output.shape, dtype):
                    outputs.append(output)
                    gradients.append(upstream.values.to(output.dtype, copy=True))
        if not outputs:
            return {}
        with context(), users_code(self._target):
            found = torch.autograd.grad(
                outputs, list(self._leaves.values()), gradients, materialize_grads=True
            )
        return {places.gradient(n): g.detach() for n, g in zip(self._leaves, found, strict=True)}


@contextlib.contextmanager
def users_code(target: Target) -> Iterator[None]:
    """Turns an exception in the block into a `ReferenceRaised` with the user's file and line."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise ReferenceRaised(describe(error, f"{target.file}:{target.line}")) from error


def run_reference(target: Target, call: Call, allowance: float, fast: bool = False) -> Expected:
    """Raises `ReferenceRaised` if the reference does. `fast` allows the target's GPU form of it."""
    fused = target.fast_reference if fast and call.device != "cpu" else None
    evaluation, meter = Evaluation(target, call), Meter(call.device, allowance)
    with meter:
        results = evaluation.forward(fused or target.reference)
    if not results:
        raise HarnessError(
            f"{target.file}:{target.line}: the reference returns no tensor and updates no input"
            " that is listed in `inplace`, so there is nothing to compare"
        )
    outputs = evaluation.outputs
    dtypes = {
        places.output(position): dtype
        for position, dtype in enumerate(_output_dtypes(target, call, outputs))
        if dtype is not None
    }
    results |= evaluation.backward(dtypes, lambda: meter)
    for name, operand in call.operands():
        dtypes[places.gradient(name)] = dtypes[places.updated(name)] = operand.values.dtype
    inputs = [value for value in evaluation.arguments.values() if isinstance(value, torch.Tensor)]
    aliasing = frozenset(
        places.output(position)
        for position, output in enumerate(outputs)
        if output is not None and any(overlap(output, given) for given in inputs)
    )
    return Expected(results, dtypes, outputs, aliasing, meter.cost, fused is not None)


def _output_dtypes(
    target: Target, call: Call, outputs: Sequence[torch.Tensor | None]
) -> list[torch.dtype | None]:
    declared = target.out_dtype
    stated = declared if isinstance(declared, tuple) else (declared,) * len(outputs)
    if len(stated) != len(outputs):
        raise HarnessError(
            f"{target.file}:{target.line}: out_dtype lists {len(stated)} dtypes,"
            f" but the reference returns {len(outputs)} outputs"
        )
    natural = _natural_dtypes(target, call, outputs) if None in stated else [None] * len(stated)
    return [
        own if name is None else getattr(torch, call.dtype if name == "dtype" else name)
        for name, own in zip(stated, natural, strict=True)
    ]


def _natural_dtypes(
    target: Target, call: Call, outputs: Sequence[torch.Tensor | None]
) -> list[torch.dtype | None]:
    """What the reference returns for the case's own dtypes. Only a new combination runs it."""
    key = (
        *(_dtype_class(argument) for argument in call.arguments.values()),
        *(out is not None and (out.dtype, out.dim(), out.numel() == 0) for out in outputs),
    )
    known = _DTYPE_CACHE.setdefault(target, {})
    if key not in known:
        if len(known) >= _DTYPE_CACHE_SIZE:
            known.clear()
        arguments = call.bind(
            lambda _, own: own.values.clone(memory_format=torch.contiguous_format)
        )
        try:
            native = places.outputs_of(target.reference(**arguments))
            known[key] = [out if out is None else out.dtype for out in native]
        except Exception:  # Some operators have no half version.
            working = {torch.float64: getattr(torch, call.dtype)}
            return [out if out is None else working.get(out.dtype, out.dtype) for out in outputs]
    return known[key]


def _dtype_class(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return argument.values.dtype, argument.values.numel() == 0
    return (float, argument == 0) if isinstance(argument, float) else repr(argument)
