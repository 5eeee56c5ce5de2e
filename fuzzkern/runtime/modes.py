"""Dispatch modes that see each torch operator: one counts work, one guards allocations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.trace import TooCostly, Trace, is_device_trouble
from fuzzkern.runtime.frames import uncompiled
from fuzzkern.runtime.memory import Buffer, assign, bits, is_far
from fuzzkern.runtime.operator_calls import OperatorCalls, call_under
from fuzzkern.runtime.randomness import RANDOM_OPERATORS, Draw, draw_of

OPERATOR_COST = 20.0
STEP_COST = 15.0
ELEMENT_COST = {"cpu": 4e-3, "cuda": 2e-5}
"""Estimated microseconds for a torch operator, an interpreted Triton one, and an element."""

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted"}
_UNINITIALISED |= {"new_empty", "new_empty_strided"}
_INITIALISED = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"}
_INITIALISED |= {"full", "full_like", "new_full", "clone"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_MAX_BUFFERS = 64
_MAX_BYTES = 2**28
"""Guarded buffers live until the call ends. Past these limits fresh memory is only poisoned."""


class Mode(TorchDispatchMode):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        uncompiled(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that this would add doubles the cost of each operator.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or else torch.compile would quietly run the eager code instead.


class Meter(Mode):
    """Adds up the cost of the operators run under it."""

    supports_higher_order_operators = True  # Or else `torch.cond` and the like would raise.

    def __init__(self, device: str, allowance: float = math.inf) -> None:
        super().__init__()
        self.cost = 0.0
        self._allowance = allowance
        self._element_cost = ELEMENT_COST[device.partition(":")[0]]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if func.namespace == "aten":
            result = self._form(func, args)(*args, **(kwargs or {}))
        else:
            result = self._call(func, args, kwargs or {})
        try:  # As `own_code` does, which is too slow for every operator.
            return self._observe(func, args, result)
        except Exception as error:
            if is_device_trouble(error):
                raise
            raise OwnFailure(f"{type(error).__name__}: {error} (after {func})") from error

    def _form(self, func: Any, args: Any) -> Any:
        """What to call for one of torch's own operators."""
        return func

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Calls an operator that may be a custom one."""
        return func(*args, **kwargs)

    def _observe(self, func: Any, args: Any, result: Any) -> Any:
        """Returns what the operator's caller gets."""
        self.cost += OPERATOR_COST
        if type(result) is torch.Tensor and not func.is_view:
            depth = _summed_length(func, args) / 50 if func._opname in _PRODUCTS else 0
            self.cost += result.numel() * self._element_cost * (1 + depth)
        if self.cost > self._allowance:
            raise TooCostly("the reference is too slow at this size")
        return result


def _summed_length(product: Any, args: Any) -> int:
    if product.namespace != "aten":
        return 0
    return next(arg for arg in reversed(args) if isinstance(arg, torch.Tensor)).size(-2)


class DrawWatch(Meter):
    """Lists what the operators run under it draw from torch's generators."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.draws: list[Draw] = []

    def _observe(self, func: Any, args: Any, result: Any) -> Any:
        if func._opname in RANDOM_OPERATORS and func.namespace == "aten":
            self.draws.append(draw_of(func, result))
        return super()._observe(func, args, result)


class GuardedAllocations(DrawWatch):
    """Gives the kernel poisoned memory between guard zones whenever it allocates."""

    def __init__(self, device: str, trace: Trace, guard_poison: int, fresh_poison: int) -> None:
        super().__init__(device)
        self.buffers: list[Buffer] = []
        self._device_type = device.partition(":")[0]
        self._trace = trace
        self._guard_poison, self._fresh_poison = guard_poison, fresh_poison
        self._bytes = 0
        self._notes_computed = self._device_type == "cuda" and bool(
            trace.probed or trace.perturbation
        )
        self.operators = OperatorCalls()

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.operators.call(func, args, kwargs, _OperatorBody(self._guarded))

    def _observe(self, func: Any, args: Any, result: Any) -> Any:
        return self._guarded(func, args, super()._observe(func, args, result))

    def _guarded(self, func: Any, args: Any, result: Any) -> Any:
        if self._notes_computed:
            self._note(func, args, result)
        blank = func._opname in _UNINITIALISED
        if not (blank or func._opname in _INITIALISED) or not self._is_ordinary(result, func):
            return result
        content, self._bytes = result, self._bytes + result.nbytes
        has_room = len(self.buffers) < _MAX_BUFFERS and self._bytes < _MAX_BYTES
        if has_room or is_far(result.shape, result.stride()):
            buffer = Buffer(_name(func), result, result.stride(), self._guard_poison)
            self.buffers.append(buffer)
            self._trace.regions.append(buffer.region)
            result = buffer.tensor.detach()
            if not blank:
                assign(result, content)
            elif self._fresh_poison == self._guard_poison and not buffer.is_far:
                return result
        if blank:
            pattern = bytes([self._fresh_poison]) * result.element_size()
            bits(result).fill_(int.from_bytes(pattern, "little", signed=len(pattern) > 1))
        return result

    def _note(self, func: Any, args: Any, result: Any) -> None:
        """Adds the memory that an operator has allocated to `Trace.computed`."""
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if self._is_ordinary(tensor, func) and not _is_view_of(tensor, args):
                self._trace.computed[tensor.untyped_storage()] = _name(func), tensor.element_size()

    def _is_ordinary(self, result: Any, func: Any) -> bool:
        return (
            type(result) is torch.Tensor
            and result.device.type == self._device_type
            and result.layout is torch.strided
            and result.numel() > 0
            and func.namespace == "aten"
            and not result.is_nested
            and not (result.is_complex() or result.is_quantized or func._schema.is_mutable)
        )


def _is_view_of(tensor: torch.Tensor, args: Any) -> bool:
    """Whether it shares the first argument's memory, as the result of `contiguous` may."""
    first = args[0] if args else None
    return isinstance(first, torch.Tensor) and _is_alias_of(tensor, first)


def _name(func: Any) -> str:
    return f"the tensor from {func._opname}()"


class _OperatorBody(Mode):
    """Guards what a custom operator allocates. Its work and its draws count as one operator's."""

    supports_higher_order_operators = True

    def __init__(self, guarded: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._guarded = guarded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call_under(self, func, args, kwargs or {})
        is_overload = isinstance(func, torch._ops.OpOverload)
        return self._guarded(func, args, result) if is_overload else result
