"""Computes in float64 for a reference that sees, and chooses, narrower dtypes.

The reference holds ordinary tensors of the dtypes that it asks for, so that `x.dtype`, type
promotion, autocast and autograd all behave as written. Each storage has a shadow: a float64 copy
with the same layout. Operators run on the shadows, and their results are rounded into the
ordinary tensors, which only a bit-cast reads.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.reference.dispatch import (
    Dispatch,
    OperatorRaised,
    ReferenceMode,
    run_operator,
    users_line,
)

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_REALS = (torch.float32, torch.bfloat16, torch.float16, *_FLOAT8)
WIDER = dict.fromkeys(_REALS, torch.float64)
WIDER |= dict.fromkeys((torch.complex64, torch.complex32), torch.complex128)
"""The dtypes that have a shadow, and the shadow's dtype."""
REAL = {dtype: dtype.to_real() for dtype in (*WIDER, torch.float64, torch.complex128)}
"""Every dtype that is computed in float64, and the dtype of its components."""

_COMPLEX = {torch.float64: torch.complex128, torch.float16: torch.complex32}
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NORMS = {"native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"}
_NORMS |= {"_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "_fused_rms_norm"}
"""Their result has the first argument's dtype, whatever the weight's."""
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass(slots=True)
class Shadow:
    """The float64 copy of one storage."""

    values: torch.Tensor
    """Some float64 tensor on the shadow's storage."""
    dtype: torch.dtype
    nbytes: int
    """With `dtype`, tells whether the ordinary storage has been resized or reinterpreted."""
    cast_down: bool = False
    """The reference as written rounds these values."""


class Widening(ReferenceMode):
    """A dispatch mode that hands each operator, with float64 arguments, to `run`."""

    def __init__(self, run: Dispatch) -> None:
        super().__init__()
        self._run = run
        self._shadows: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()
        self.left_torch = ""
        """`file:line` where the reference first took floats out of torch, if it did."""

    def shadow(self, tensor: torch.Tensor) -> Shadow:
        storage, dtype = tensor.untyped_storage(), REAL[tensor.dtype]
        shadow = self._shadows.get(storage)
        if shadow is None or shadow.dtype is not dtype or shadow.nbytes != storage.nbytes():
            values = torch.empty(0, dtype=dtype, device=tensor.device).set_(storage).double()
            shadow = self._shadows[storage] = Shadow(values, dtype, storage.nbytes())
        return shadow

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's float64 values, as a view of its shadow. Call it outside the mode."""
        if tensor.dtype not in WIDER:
            return tensor
        if tensor.layout is not torch.strided:
            return tensor.to(WIDER[tensor.dtype])
        values, offset = self.shadow(tensor).values, tensor.storage_offset()
        if tensor.is_complex():
            strides = [2 * stride for stride in tensor.stride()]
            pairs = values.as_strided((*tensor.shape, 2), (*strides, 1), 2 * offset)
            view = torch.view_as_complex(pairs)
            return view.conj() if tensor.is_conj() else view
        view = values.as_strided(tensor.shape, tensor.stride(), offset)
        return view._neg_view() if tensor.is_neg() else view

    def narrow(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor of `dtype`, with `wide` for its shadow. Call it outside the mode."""
        if dtype not in WIDER or wide.layout is not torch.strided:
            return wide
        tensor = wide.to(dtype)
        if wide.untyped_storage().nbytes() != wide.nbytes or wide.stride() != tensor.stride():
            wide = torch.empty_like(tensor, dtype=wide.dtype).copy_(wide)
        if wide.is_complex():
            wide = torch.view_as_real(wide.resolve_conj())
        self._shadows[tensor.untyped_storage()] = Shadow(wide, REAL[dtype], tensor.nbytes)
        return tensor

    def like(self, wide: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        """A stand-in for `tensor` with other values."""
        made = self.narrow(wide, tensor.dtype)
        if made.dtype in WIDER and tensor.layout is torch.strided:
            self.shadow(made).cast_down = self.shadow(tensor).cast_down
        return made

    def result(self, place: str, tensor: torch.Tensor) -> torch.Tensor:
        """The float64 values of one of the reference's results."""
        return self.wide(tensor.detach())

    def export(self, tensor: torch.Tensor, as_array: bool) -> torch.Tensor:
        """What numpy, or Python's floats, are given for a tensor."""
        return self.wide(tensor).detach()

    def constant(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of `dtype`, from numbers that come from numpy or Python."""
        func = torch.ops.aten.lift_fresh.default
        return self.narrow(self._run(func, (), (wide,), {}), dtype)

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func is torch.ops.aten._efficientzerotensor.default:  # It has no memory to read.
            func = torch.ops.aten.zeros.default
        kind = _kind(func)
        if kind == "composite" and torch.is_inference_mode_enabled():
            with self:  # Outside inference mode, autograd has taken it apart already.
                return run_operator(func.decompose, *args, **kwargs)
        if kind == "metadata":
            return run_operator(func, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if kind == "constant" and args[0].dtype in REAL:
                return self.constant(self.wide(args[0]), args[0].dtype)
            if kind == "random":
                return self._random(func, args, kwargs)
            return self._compute(func, args, kwargs)

    def _random(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Draws in the dtype as written, since a generator gives other numbers in float64."""
        result = run_operator(func, *args, **kwargs)
        for tensor in _written(func, args, kwargs):
            self.wide(tensor).copy_(tensor)
        return result

    def _compute(self, func: Any, args: tuple, kwargs: dict) -> Any:
        operands: list[torch.Tensor] = []
        stated: list[torch.dtype] = []

        def widened(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if value.dtype in REAL:
                    if value.layout is torch.strided:  # A sparse one has no shadow, but is float64.
                        operands.append(value)
                    return self.wide(value)
            elif isinstance(value, list):
                return [widened(item) for item in value]
            elif isinstance(value, torch.dtype) and value in REAL:
                stated.append(value)
                return WIDER.get(value, value)
            return value

        wide_args = tuple(map(widened, args))
        wide_kwargs = {key: widened(value) for key, value in kwargs.items()}
        dtype = _result_dtype(func, args, operands, stated)
        try:
            result = self._operate(func, (args, kwargs), (wide_args, wide_kwargs), operands, dtype)
        except OperatorRaised as refusal:
            return _without_float64(func, args, kwargs, operands, refusal)
        if func._schema.is_mutable:
            return self._write_back(
                func, (args, kwargs), (wide_args, wide_kwargs), operands, result
            )
        return self._results(func, result, operands, dtype or torch.get_default_dtype())

    def _operate(
        self,
        func: Any,
        given: tuple[tuple, dict],
        wide: tuple[tuple, dict],
        operands: Sequence[torch.Tensor],
        dtype: torch.dtype | None,
    ) -> Any:
        """Runs the operator on the `wide` arguments. `dtype` is its result's, as written."""
        args, kwargs = wide
        if form := _FLOAT64_FORMS.get(func):
            return run_operator(form, functools.partial(_call, self._run), *args, **kwargs)
        if dtype is not None:
            return run_operator(self._run, func, (), args, kwargs)
        default = torch.get_default_dtype()  # What `arange(3) / 7` and `ones(3)` are made in.
        torch.set_default_dtype(torch.float64)
        try:
            return run_operator(self._run, func, (), args, kwargs)
        finally:
            torch.set_default_dtype(default)

    def _results(
        self, func: Any, result: Any, operands: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(self._results(func, item, operands, dtype) for item in result)
        if not isinstance(result, torch.Tensor) or result.dtype not in REAL:
            return result
        if result.is_complex():
            dtype = _COMPLEX.get(dtype, torch.complex64)
        tensor = self.narrow(result, dtype)
        self._computed(func, tensor, result, operands)
        return tensor

    def _write_back(
        self,
        func: Any,
        given: tuple[tuple, dict],
        wide: tuple[tuple, dict],
        operands: Sequence[torch.Tensor],
        result: Any,
    ) -> Any:
        """Brings the tensors that an operator wrote to up to date, and returns those."""
        written = {}
        for tensor, values in zip(_written(func, *given), _written(func, *wide), strict=True):
            written[id(values)] = tensor
            if tensor.layout is not torch.strided:
                tensor.copy_(values)
            elif tensor is values:  # It may be an integer view of floats.
                self._shadows.pop(tensor.untyped_storage(), None)
            else:
                if tensor.shape != values.shape:  # `out=` resizes.
                    self.wide(tensor.resize_(values.shape)).copy_(values.clone())
                self._computed(func, tensor.copy_(values), values, operands)

        def as_written(item: Any) -> Any:
            if id(item) in written:
                return written[id(item)]
            return self._results(func, item, operands, _promoted(operands) or torch.float64)

        several = isinstance(result, tuple | list)
        return type(result)(map(as_written, result)) if several else as_written(result)

    def _computed(
        self, func: Any, tensor: torch.Tensor, wide: torch.Tensor, operands: Sequence[torch.Tensor]
    ) -> None:
        """A hook, called for each floating tensor that an operator has made or written to."""


@functools.cache
def _kind(func: Any) -> str:
    name = func._opname
    if name == "lift_fresh":
        return "constant"
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        return "composite"
    if func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", *_BLANK):
        return "metadata"
    draws = name.endswith(("_", "_like")) or name.startswith("rand")
    return "random" if draws and torch.Tag.nondeterministic_seeded in func.tags else "arithmetic"


def is_metadata(func: Any) -> bool:
    """Whether an operator only makes a view or allocates, so that it has no shadow to run on."""
    return _kind(func) == "metadata"


def _written(func: Any, args: tuple, kwargs: dict) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for position, name in _written_parameters(func):
        value = args[position] if position < len(args) else kwargs.get(name)
        found += value if isinstance(value, list) else [] if value is None else [value]
    return found


@functools.cache
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    parameters = enumerate(func._schema.arguments)
    return [(at, p.name) for at, p in parameters if p.alias_info and p.alias_info.is_write]


def _result_dtype(
    func: Any, args: tuple, operands: Sequence[torch.Tensor], stated: Sequence[torch.dtype]
) -> torch.dtype | None:
    """The real dtype of an operator's floating results, or None for the default dtype."""
    if stated:
        return REAL[stated[0]]
    if func in _SOFTMAXES and args[2]:  # half_to_float
        return torch.float32
    return _promoted(operands[:1] if func._opname in _NORMS else operands)


def _promoted(operands: Sequence[torch.Tensor]) -> torch.dtype | None:
    """torch's promotion, extended to float8 and to operators that torch would refuse to mix."""
    dtypes = {REAL[operand.dtype] for operand in operands}
    if len(dtypes) > 1:
        dtypes = {REAL[operand.dtype] for operand in operands if operand.dim()} or dtypes
    if len(dtypes) > 1:
        return functools.reduce(torch.promote_types, dtypes.difference(_FLOAT8) or {torch.float32})
    return dtypes.pop() if dtypes else None


def _without_float64(
    func: Any, args: tuple, kwargs: dict, operands: Sequence[torch.Tensor], refusal: OperatorRaised
) -> Any:
    """Refuses to judge an operator that runs as written, but has no float64 form."""
    words = str(refusal.__cause__).lower()
    if not any(word in words for word in ("double", "float", "dtype", "half", "scalar type")):
        raise refusal
    if any(operand.dtype in WIDER for operand in operands):
        run_operator(func, *args, **kwargs)
        raise Unrunnable(f"{users_line()}: {func} has no float64 form, so it cannot be judged")
    raise refusal


def _call(run: Dispatch, func: Any, *args: Any) -> Any:
    return run(func, (), args, {})


def _scaled_mm(
    call: Any, a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *_: Any, **__: Any
) -> torch.Tensor:
    aten = torch.ops.aten
    product = call(aten.mm.default, a, b)
    product = call(aten.mul.Tensor, call(aten.mul.Tensor, product, scale_a), scale_b)
    return product if bias is None else call(aten.add.Tensor, product, bias)


def _softmax(func: Any, call: Any, x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    return call(func, x, dim, False)


def _without_dtype(func: Any, call: Any, a: torch.Tensor, b: torch.Tensor, dtype: Any) -> Any:
    return call(func, a, b)


_SOFTMAXES = (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default)
_FLOAT64_FORMS: dict[Any, Any] = {
    torch.ops.aten._scaled_mm.default: _scaled_mm,
    torch.ops.aten.mm.dtype: functools.partial(_without_dtype, torch.ops.aten.mm.default),
    torch.ops.aten.bmm.dtype: functools.partial(_without_dtype, torch.ops.aten.bmm.default),
    **{func: functools.partial(_softmax, func) for func in _SOFTMAXES},
}
"""For operators whose arguments presuppose a narrow dtype."""
