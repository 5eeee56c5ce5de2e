"""Runs the reference in float64, forward and backward."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fuzzkern.errors import HarnessError, UsageError
from fuzzkern.execution import places
from fuzzkern.execution.blame import ReferenceRaised, own_code
from fuzzkern.execution.boundary import Boundary
from fuzzkern.execution.call import Call, Operand
from fuzzkern.execution.dispatch import is_machine_error
from fuzzkern.execution.generic import FunctionWatch, NotGeneric, OperatorWatch
from fuzzkern.execution.memory import overlap
from fuzzkern.execution.modes import Meter, Mode
from fuzzkern.execution.trace import Unrunnable
from fuzzkern.execution.widening import REAL, WIDER, Widening
from fuzzkern.spec.loading import describe
from fuzzkern.spec.target import Function, Target

Change = Callable[[str, torch.Tensor], torch.Tensor]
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
    widened: bool = False
    """The reference depends on dtypes, so it has to be run under a `Widening`."""


class Evaluation:
    """One run of a reference or witness function on copies of a call's inputs.

    It runs under `mode`. Floating inputs are float64, unless that is a `Widening`, under which
    they keep their dtypes. `change` maps an input's name and float64 values to others.
    """

    def __init__(
        self, target: Target, call: Call, mode: Mode | None = None, change: Change | None = None
    ) -> None:
        self._target, self._call, self._mode, self._change = target, call, mode, change
        self.widening = mode if isinstance(mode, Widening) else None
        self._leaves: dict[str, torch.Tensor] = {}
        self.arguments = call.bind(self._copy)
        self.outputs: list[torch.Tensor | None] = []

    def _copy(self, name: str, operand: Operand) -> torch.Tensor:
        values = operand.values
        if not values.is_floating_point():
            return values.clone(memory_format=torch.contiguous_format)
        wide = values.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        copy = self._held(self._change(name, wide) if self._change else wide, values.dtype)
        if name not in self._call.grad:
            return copy
        self._leaves[name] = copy.requires_grad_()
        if name not in self._target.inplace:
            return copy
        clone = copy.clone()
        self.wide(clone).copy_(self.wide(copy))
        return clone

    def _held(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.widening.narrow(wide, dtype) if self.widening else wide

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the values that are computed with, for a tensor that the function holds."""
        return self.widening.wide(tensor.detach()) if self.widening else tensor.detach()

    def changed(
        self, tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """For hooks: the tensor with other values, made unseen by the mode."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), own_code():
            before = self.wide(tensor)
            if (after := change(before)) is before:
                return tensor
            return self.widening.like(after, tensor) if self.widening else after

    def forward(
        self, function: Function, watch: TorchFunctionMode | None = None
    ) -> dict[str, torch.Tensor]:
        overwritable = {n: t for n, t in self.arguments.items() if n in self._target.inplace}
        versions = {n: t._version for n, t in overwritable.items() if isinstance(t, torch.Tensor)}
        watch = Boundary(self.widening) if self.widening else watch
        with self._running(watch), users_code(self._target):
            returned = function(**self.arguments)
        self.outputs = places.outputs_of(returned)
        if not all(out is None or isinstance(out, torch.Tensor) for out in self.outputs):
            raise HarnessError(
                f"{self._target.file}:{self._target.line}: the reference must return a tensor or a"
                f" tuple of tensors, not {', '.join(type(out).__name__ for out in self.outputs)}"
            )
        if self.left_torch:  # numpy's results are on the host.
            self.outputs = [out if out is None else self._moved(out) for out in self.outputs]
        results = {places.output(i): t for i, t in enumerate(self.outputs) if t is not None}
        for name, version in versions.items():
            if overwritable[name]._version > version:
                results[places.updated(name)] = overwritable[name]
        return {place: self._result(place, tensor) for place, tensor in results.items()}

    def backward(self, dtypes: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
        edges, gradients = [], []
        for position, output in enumerate(self.outputs):
            if self._leaves and output is not None and output.requires_grad:
                dtype = dtypes[places.output(position)]
                if upstream := self._call.gradient(position, output.shape, dtype):
                    edges.append(get_gradient_edge(output))
                    wide = WIDER.get(output.dtype, output.dtype) if self.widening else output.dtype
                    values = upstream.values.to(output.device, wide, copy=True)
                    gradients.append(self._held(values, output.dtype))
        if not edges:
            self._check_differentiable()
            return {}
        # Given tensors instead of edges, autograd would suspend `Boundary` for the whole pass.
        leaves = [get_gradient_edge(leaf) for leaf in self._leaves.values()]
        watch = Boundary(self.widening) if self.widening and self.left_torch else None
        with self._running(watch), users_code(self._target):
            found = torch.autograd.grad(edges, leaves, gradients, allow_unused=True)
        results = {}
        for (name, leaf), gradient in zip(self._leaves.items(), found, strict=True):
            place = places.gradient(name)
            results[place] = self._result(
                place, torch.zeros_like(leaf) if gradient is None else gradient
            )
        return results

    @property
    def left_torch(self) -> str:
        """`file:line` where the function first gave floats to numpy or Python, if it did."""
        return self.widening.left_torch if self.widening else ""

    def _check_differentiable(self) -> None:
        differentiable = any(out is not None and out.requires_grad for out in self.outputs)
        if self._leaves and self.left_torch and not differentiable:
            raise Unrunnable(
                f"{self.left_torch}: the reference leaves torch here, so it has no gradient of"
                f" {', '.join(self._leaves)}. Give it a backward in a torch.autograd.Function"
            )

    def _moved(self, output: torch.Tensor) -> torch.Tensor:
        with self._running(None):
            return output.to(self._call.device)

    def _result(self, place: str, tensor: torch.Tensor) -> torch.Tensor:
        return self.widening.result(place, tensor) if self.widening else tensor.detach()

    @contextlib.contextmanager
    def _running(self, watch: TorchFunctionMode | None) -> Iterator[None]:
        nothing = contextlib.nullcontext()
        operators = _float64_operators() if self.widening else nothing
        with _uncompiled(), operators, self._mode or nothing, watch or nothing:
            yield


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Makes `torch.compile` run eager code. Dynamo takes seconds to import, so not for this."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


@contextlib.contextmanager
def _float64_operators() -> Iterator[None]:
    """Keeps torch from choosing, for narrow dtypes, fused operators that lack float64."""
    onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_mkldnn_enabled(onednn)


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
    """Raises `ReferenceRaised` if the reference does. `fast` allows the target's GPU form of it.

    A reference that depends on dtypes is run again, widened. One that then raises may count on
    float64 inputs, and is given them.
    """
    fused = target.fast_reference if fast and call.device != "cpu" else None

    def attempt(way: Literal["generic", "widened", "float64"]) -> Expected:
        return _attempt(target, call, Meter(call.device, allowance), way, fused)

    if fused or target.native:  # A fast reference, and the audit's, see to float64 themselves.
        return attempt("float64")
    refusal = None
    try:
        return attempt("generic")
    except NotGeneric:
        pass
    except ReferenceRaised as error:
        if error.__cause__ and is_machine_error(error.__cause__):
            raise
        refusal = error
    try:
        return attempt("widened")
    except ReferenceRaised as error:
        if refusal:
            raise
        refusal = error
    try:
        return attempt("float64")
    except ReferenceRaised:
        raise refusal from refusal.__cause__


def _attempt(
    target: Target, call: Call, meter: Meter, way: str, fused: Function | None
) -> Expected:
    mode: Mode = meter
    watch = None
    if way == "widened":
        mode = Widening(meter.__torch_dispatch__)
    elif way == "generic":
        dtypes_given = {operand.values.dtype for _, operand in call.operands()} & REAL.keys()
        # A witness or a fast reference equals the reference on float64 inputs, so there the
        # inputs' dtype is float64 for all three.
        truthful = dtypes_given <= {torch.float64} or target.witness or target.fast_reference
        mode = OperatorWatch(meter.__torch_dispatch__, len(dtypes_given) > 1 and not truthful)
        watch = FunctionWatch(dtype_reads=not truthful)
    evaluation = Evaluation(target, call, mode)
    results = evaluation.forward(fused or target.reference, watch)
    if not results:
        raise HarnessError(
            f"{target.file}:{target.line}: the reference returns no tensor and updates no input"
            " that is listed in `inplace`, so there is nothing to compare"
        )
    outputs = evaluation.outputs
    dtypes = {
        places.output(position): dtype
        for position, dtype in enumerate(_output_dtypes(target, call, evaluation))
        if dtype is not None
    }
    if isinstance(mode, OperatorWatch):
        mode.mixed = False  # Autograd's own writes are no casts.
    results |= evaluation.backward(dtypes)
    for name, operand in call.operands():
        dtypes[places.gradient(name)] = dtypes[places.updated(name)] = operand.values.dtype
    inputs = [value for value in evaluation.arguments.values() if isinstance(value, torch.Tensor)]
    aliasing = frozenset(
        places.output(position)
        for position, output in enumerate(outputs)
        if output is not None and any(overlap(output, given) for given in inputs)
    )
    widened = way == "widened"
    return Expected(results, dtypes, outputs, aliasing, meter.cost, fused is not None, widened)


def _output_dtypes(target: Target, call: Call, evaluation: Evaluation) -> list[torch.dtype | None]:
    declared, outputs = target.out_dtype, evaluation.outputs
    stated = declared if isinstance(declared, tuple) else (declared,) * len(outputs)
    if len(stated) != len(outputs):
        raise HarnessError(
            f"{target.file}:{target.line}: out_dtype lists {len(stated)} dtypes,"
            f" but the reference returns {len(outputs)} outputs"
        )
    natural = [out if out is None else out.dtype for out in outputs]
    if None in stated and (evaluation.left_torch or not evaluation.widening):
        natural = _natural_dtypes(target, call, outputs)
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
        try:
            native = run_natively(target, call, target.reference)
        except ReferenceRaised:  # Some operators have no half version.
            native = []
        if [out is None for out in native] != [out is None for out in outputs]:
            working = {torch.float64: getattr(torch, call.dtype)}
            return [out if out is None else working.get(out.dtype, out.dtype) for out in outputs]
        known[key] = [out if out is None else out.dtype for out in native]
    return known[key]


def run_natively(target: Target, call: Call, function: Function) -> list[Any]:
    """The outputs that torch itself gives, in the case's own dtypes."""
    arguments = call.bind(lambda _, x: x.values.clone(memory_format=torch.contiguous_format))
    with _uncompiled(), users_code(target):
        return places.outputs_of(function(**arguments))


def _dtype_class(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return argument.values.dtype, argument.values.numel() == 0
    return (float, argument == 0) if isinstance(argument, float) else repr(argument)
