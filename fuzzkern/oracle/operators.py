"""Which rounding rule each torch operator gets. One that is in no set here gets a cautious one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch._decomp import decomposition_table


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISONS = _names("""
    eq ne lt le gt ge threshold threshold_backward hardtanh_backward hardshrink hardshrink_backward
""")
EXACT = COMPARISONS | _names("""
    _local_scalar_dense _to_copy _unsafe_index _unsafe_view abs amax amin aminmax argmax argmin cat
    ceil clamp clamp_max clamp_min clone constant_pad_nd convert_element_type copy copysign cummax
    cummin detach diag_embed diagonal_backward diagonal_scatter embedding empty empty_like
    empty_strided eye fill flip floor fmax fmin frac full full_like gather hardtanh im2col index
    index_copy index_fill index_select masked_fill masked_scatter masked_scatter_backward
    masked_select max max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d maximum
    min minimum nan_to_num neg new_empty new_empty_strided new_full new_ones new_zeros ones
    ones_like reflection_pad1d reflection_pad2d relu repeat repeat_interleave replication_pad1d
    replication_pad2d resize roll round scalar_tensor scatter select_backward select_scatter set sgn
    sign slice_backward slice_scatter squeeze stack t take transpose tril triu trunc unsqueeze
    upsample_nearest1d upsample_nearest2d where zero zeros zeros_like as_strided as_strided_scatter
""")
"""They move, pick or make values without rounding."""

MOVES = _names("""
    _unsafe_index abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd copy embedding
    fill flip gather index index_copy index_fill index_select masked_fill masked_select maximum
    minimum neg relu repeat roll select_backward select_scatter slice_backward slice_scatter stack
    tril triu where zero
""")
"""Rounding their result comes to the same as rounding their arguments."""
STORING = _names("clamp clamp_max clamp_min masked_fill")
"""They put a Python number into their result, where it has the result's dtype."""
SCATTERS = _names("index_add scatter_add index_put _index_put_impl scatter copy")
"""In place, they leave most of their first argument unread."""

UNSTABLE = _names("sort topk kthvalue median nanmedian mode")
"""Exact, but free to break ties either way."""

ADDITIONS = _names("add sub rsub")
WELL_CONDITIONED = _names(
    "mul div reciprocal sqrt rsqrt arange linspace lift_fresh lift_fresh_copy"
)
"""One rounding of the result covers any rounding of the arguments."""

FUNCTIONS = _names("""
    exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc erfinv sigmoid softplus logaddexp2 xlogy hypot lgamma digamma
    fmod remainder
""")
"""Pointwise, and approximated: right for an argument that is off by one rounding."""

GROWING = _names("exp exp2 expm1 sinh cosh mul prod cumprod")
"""An infinite result from finite arguments is an overflow here, and never a pole."""

MATRIX_PRODUCTS = _names("mm bmm mv dot vdot addmm addmv baddbmm")
PRODUCTS = MATRIX_PRODUCTS | _names("addbmm _trilinear convolution convolution_backward")
AVERAGES = _names("""
    mean avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward
""")
SUMS = (
    PRODUCTS
    | AVERAGES
    | _names("""
    sum nansum cumsum trace index_add scatter_add index_put _index_put_impl _unsafe_index_put put
    embedding_dense_backward unfold_backward col2im max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward reflection_pad1d_backward reflection_pad2d_backward
    replication_pad1d_backward replication_pad2d_backward
""")
)
"""Linear in each floating argument, so that absolute arguments give the sum of absolute terms."""

CHAINS = _names("prod cumprod")
SOFTMAXES = _names("_softmax _log_softmax")

MAKING_WHOLE = _names("round floor ceil trunc")
KEEPING_WHOLE = ADDITIONS | _names("""
    _to_copy abs clamp clamp_max clamp_min clone masked_fill maximum minimum mul
    nan_to_num neg where
""")
"""Whole numbers in, whole numbers out."""

Axes = list[int] | None


def _variance(
    x: torch.Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> torch.Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    count = x.numel() // max(squares.numel(), 1)
    return squares / max(count - (1 if correction is None else correction), 0)


def _variance_and_mean(x: torch.Tensor, dim: Axes = None, **options: Any) -> Any:
    return _variance(x, dim, **options), x.mean(dim, keepdim=options.get("keepdim", False))


def _vector_norm(
    x: torch.Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, **_: Any
) -> Any:
    if not 0 < ord < float("inf"):
        return NotImplemented
    return x.abs().pow(ord).sum(dim, keepdim=keepdim).pow(1 / ord)


def _lstm_cell(
    of_input: torch.Tensor,
    of_hidden: torch.Tensor,
    cell: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """What a GPU runs after each step's two products. Its workspace is left as it is."""
    terms = of_input + of_hidden
    for bias in (input_bias, hidden_bias):
        terms = terms if bias is None else terms + bias
    enter, forget, _, leave = terms.sigmoid().chunk(4, 1)
    cell = forget * cell + enter * terms.chunk(4, 1)[2].tanh()
    return leave * cell.tanh(), cell


def _gru_cell(
    of_input: torch.Tensor,
    of_hidden: torch.Tensor,
    hidden: torch.Tensor,
    input_bias: torch.Tensor | None = None,
    hidden_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `_lstm_cell`."""
    of_input = of_input if input_bias is None else of_input + input_bias
    of_hidden = of_hidden if hidden_bias is None else of_hidden + hidden_bias
    reset, update, _ = (of_input + of_hidden).sigmoid().chunk(3, 1)
    new = (of_input.chunk(3, 1)[2] + reset * of_hidden.chunk(3, 1)[2]).tanh()
    return new + update * (hidden - new)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "var": _variance,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "var_mean": _variance_and_mean,
    "linalg_vector_norm": _vector_norm,
    "logaddexp": lambda a, b: torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0),
    "silu": lambda x: x * x.sigmoid(),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
"""For operators that torch does not decompose, or only into a primitive with no rule or into an
overflow."""


def decomposition(func: Any) -> Callable[..., Any] | None:
    """The operator in terms of simpler ones, if known. Autograd takes composite operators apart
    itself, except for those inside a decomposition."""
    listed = DECOMPOSITIONS.get(name_of(func)) or decomposition_table.get(functional(func))
    composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return listed or (func.decompose if composite else None)


def name_of(func: Any) -> str:
    return func._opname.removesuffix("_")


@functools.cache
def functional(func: Any) -> Any:
    """The form of an operator that writes to none of its arguments."""
    if not func._schema.is_mutable:
        return func
    packet = getattr(torch.ops.aten, name_of(func), None)
    overloads = (getattr(packet, name) for name in packet.overloads()) if packet else ()
    pure = (overload for overload in overloads if not overload._schema.is_mutable)
    return next((overload for overload in pure if _inputs(overload) == _inputs(func)), packet)


def _inputs(func: Any) -> list[str]:
    return [str(parameter.type) for parameter in func._schema.arguments if not parameter.is_out]


def is_view(func: Any) -> bool:
    return func.is_view or func._opname == "_unsafe_view"


def is_float(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a dense floating tensor."""
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return dense and value.is_floating_point()


def mapped(args: tuple, change: Callable[[torch.Tensor], torch.Tensor]) -> tuple:
    return tuple(change(value) if is_float(value) else value for value in args)


def finite_size(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return abs(value) if math.isfinite(value) else 0.0
    inexact = value.is_floating_point() or value.is_complex()
    return value.abs().nan_to_num_(0, 0, 0) if inexact else value.double().abs()
