"""A dispatch mode under which float64 code errs as a float32 kernel might."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fuzzkern.model.dtypes import FLOATS, Format
from fuzzkern.model.trace import TooCostly
from fuzzkern.oracle import operators
from fuzzkern.oracle.integers import WholeNumbers
from fuzzkern.oracle.noise import FLOAT32, Arithmetic, Noise, held_in, sum_growth
from fuzzkern.oracle.operators import finite_size, functional, is_float, mapped, name_of
from fuzzkern.oracle.overflow import OverflowWatch
from fuzzkern.oracle.products import ElementwiseProducts
from fuzzkern.runtime.reference.convolution import quickest
from fuzzkern.runtime.reference.dispatch import OperatorRaised, ReferenceMode, run_operator

Rule = Callable[["Rounding", Any, tuple, dict], Any]
_CUT_SPREAD = 0.6
"""The standard deviation of a product of two cut operands, in units of their roundoff."""

_INFINITE = 2.0**1020
"""Stands for an infinity in a sort."""


class Rounding(ReferenceMode):
    """Adds each operator's rounding error to its result. docs/budgets.md has the rules."""

    def __init__(self, arithmetic: Arithmetic, noise: Noise, dtype: str) -> None:
        super().__init__()
        self.arithmetic, self._noise, self._dtype = arithmetic, noise, dtype
        self._inputs: dict[int, torch.Tensor] = {}
        self.longest_axis = 1
        """The longest axis of any input."""
        self.overflow = OverflowWatch(dtype != "float64", self._inputs.values())
        self._depth = 0
        self.whole = WholeNumbers()
        self._products = ElementwiseProducts(self._cut_factor)
        self._has_leaned = False
        self.operators = 0
        self.most_operators = math.inf
        self.backward = False
        self.narrow = False
        """The function itself left float64, so that noise far below float32's is lost on it."""

    def add_input(self, value: Any) -> None:
        """Notes a tensor that the kernel has exactly: an input, or an input cast up."""
        if is_float(value):
            self._inputs[_storage(value)] = value
            self.longest_axis = max(self.longest_axis, *value.shape, 1)

    def is_input(self, tensor: torch.Tensor) -> bool:
        return _storage(tensor) in self._inputs

    def restored(self, saved: torch.Tensor) -> torch.Tensor:
        """A tensor of the forward pass, as the backward pass may see it."""
        narrow = self.arithmetic.saved
        if not narrow or not is_float(saved) or self.is_input(saved):
            return saved
        return self._noise.coarsened(saved, narrow)

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._with_noise(func, args, kwargs)
        except OperatorRaised:
            raise
        except Exception:
            run_operator(func, *args, **kwargs)  # If this runs, it was our rule that failed.
            raise

    def _with_noise(self, func: Any, args: tuple, kwargs: dict) -> Any:
        rule, pure = _rule(func), functional(func)
        if rule and "out" in kwargs and is_float(out := kwargs["out"]) and _has_one_result(pure):
            result = self._with_noise(pure, args, {k: v for k, v in kwargs.items() if k != "out"})
            self.whole.note(out, None)
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        self.operators += rule is not None
        if rule is None:
            return run_operator(func, *args, **kwargs)
        if self.operators > self.most_operators:
            raise TooCostly("the witnesses are too slow at this size")
        if rule is not Rounding._exact and any(map(_has_no_rules, args)):
            rule = Rounding._unknown
        self.overflow.note_mask_value(func, args)
        terms = self.whole.terms(func, args, kwargs)
        result = rule(self, func, args, kwargs)
        if not operators.is_view(func):
            self.whole.note(result, terms)
            # Where every intermediate is narrow, each product has been cut already.
            if self.arithmetic.operands and not self.arithmetic.intermediates:
                self._products.note(name_of(func), args, result, self.backward)
        for tensor in filter(is_float, _listed(result)):
            self.narrow |= tensor.dtype is not torch.float64
        return result

    def _exact(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """A kernel holds a Python number in float32, and may compare in the working dtype."""
        if self._noise.style.gain >= 1 and self._dtype != "float64":
            name = name_of(func)
            stores = self.arithmetic.intermediates and name in operators.STORING
            compares = (stores or name in operators.COMPARISONS) and self._noise.style.flush
            # No kernel compares in float8.
            narrow = self._dtype in FLOATS and not FLOATS[self._dtype].is_float8
            dtype = self._dtype if compares and narrow else "float32"
            args = tuple(held_in(a, dtype) if isinstance(a, float) else a for a in args)
        return func(*args, **kwargs)

    def _unstable(self, func: Any, args: tuple, kwargs: dict) -> Any:
        values = args[0]
        if values.dtype is not torch.float64 or kwargs.get("stable"):
            return func(*args, **kwargs)
        is_ranking = name_of(func) in ("sort", "topk")
        if is_ranking and self._noise.style.sign and values.dim():
            return _ranked_in_order(func, args, kwargs, last_wins=self._noise.style.sign < 0)
        if is_ranking:  # NaNs tie too, and so do infinities, and only a number can be nudged.
            values = values.nan_to_num(4 * _INFINITE, _INFINITE, -_INFINITE)
        nudge = (finite_size(values) * 2.0**-48 + 2.0**-200) * self._noise.scatter(values)
        result = func(values + nudge, *args[1:], **kwargs)
        if is_ranking:
            ranked = result[0].masked_fill_(result[0] > 2 * _INFINITE, torch.nan)
            ranked.copy_(ranked.where(ranked.abs() < _INFINITE / 2, ranked * torch.inf))
        return result

    def _addition(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if not any(map(is_float, args)):
            return self._one_rounding(func, args, kwargs)
        size = finite_size(args[0]) + finite_size(args[1]) * abs(kwargs.get("alpha", 1))
        if any(map(self._products.is_term, args)):
            args = self._changed(func, args, self._products.added)
        result = func(*args, **kwargs)
        self.overflow.note(size)
        return self._perturbed(result, size * self.arithmetic.roundoff, cancels=True)

    def _one_rounding(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name = name_of(func)
        may_grow = self.overflow.enabled and name in operators.GROWING - {"mul"}
        finite = _all_finite(args) if may_grow else None
        zero, share = self._zero_factor(name, args), self._inexact(name, args)
        folded = self.whole.folded(args) if name == "mul" else None
        if self.arithmetic.operands and name == "mul":
            if self._products.needs_no_sum(args, self.backward):
                args = self._changed(func, args, self._cut_factor)
        result = func(*args, **kwargs)
        if not is_float(result) or kwargs.get("rounding_mode"):
            return result
        if name == "lift_fresh":
            result = result.clone()
        if zero is not None:
            result.masked_fill_(zero.to(result.device), 0)
        size = finite_size(result)
        # An overflow inside torch's decomposition of an operator is not the reference's.
        if not self._depth or name in ("mul", "pow", "div"):
            grown = None if finite is None else finite & result.isinf()
            self.overflow.note(size if grown is None else size.double().masked_fill(grown, 1e300))
        size = size if folded is None else size.maximum(folded)
        return self._perturbed(result, size * (share * self.arithmetic.roundoff))

    def _inexact(self, name: str, args: tuple) -> Any:
        """False where it scales by a given power of two, so that a quantiser's ties are judged."""
        factor = args[1] if name in ("mul", "div") else None
        if isinstance(factor, int | float):
            return abs(math.frexp(factor)[0]) != 0.5
        if name == "div" and is_float(factor) and self.is_input(factor):
            return torch.frexp(factor).mantissa.abs() != 0.5
        return True

    def _zero_factor(self, name: str, args: tuple) -> torch.Tensor | None:
        """Where autograd multiplies by a zero that a closed form would never multiply by."""
        if not (self.backward and self._noise.style.strong_zero and name in ("mul", "div")):
            return None
        factors = [a == 0 for a in args[: 2 if name == "mul" else 1] if isinstance(a, torch.Tensor)]
        return functools.reduce(torch.logical_or, factors) if factors else None

    def _function(self, func: Any, args: tuple, kwargs: dict) -> Any:
        exponent = args[1] if name_of(func) == "pow" else None
        result = self._one_rounding(func, self._jittered(func, args), kwargs)
        if isinstance(exponent, float) and not exponent.is_integer() and is_float(result):
            # The exponent is rounded too, and x^y is often computed as exp(y log x).
            size = finite_size(result * result.abs().log())
            self._perturbed(result, size * self.arithmetic.roundoff)
        return result

    def _sum(self, func: Any, args: tuple, kwargs: dict) -> Any:
        name, arithmetic = name_of(func), self.arithmetic
        if not any(map(is_float, args)):
            return func(*args, **kwargs)
        positive = {key: abs(v) if key in ("alpha", "beta") else v for key, v in kwargs.items()}
        positive.pop("out", None)
        pure = quickest(functional(func), args)
        sizes = pure(*mapped(args, finite_size), **positive)
        counts = pure(*mapped(args, lambda x: (x != 0).to(x.dtype)), **positive)
        convolved = arithmetic.convolved if name.startswith("convolution") else None
        narrow, style, squares = arithmetic.operands or convolved, self._noise.style, sizes
        if narrow and name in operators.PRODUCTS:
            for operand in args:
                self._watch_narrow(operand, narrow)
        float8 = arithmetic.float8_run and name in operators.PRODUCTS
        if float8 or (narrow and style.lean):
            squares = pure(*mapped(args, lambda x: finite_size(x).square()), **positive)
        if narrow and not style.lean:
            args = self._changed(func, args, functools.partial(self._cut_operand, name, narrow))
        result = self._skipping_zeros(name, quickest(func, args), args, kwargs)
        each = zip(*map(_listed, (result, sizes, counts, squares)), strict=True)
        for out, size, count, square in each:
            if not is_float(out) or not out.numel():
                continue
            terms = max(args[0].numel() / out.numel(), 1) if name in operators.AVERAGES else 1
            size, count = size.abs(), count.abs() * terms
            self.overflow.note(size * terms if terms > 1 else size)
            if narrow and self.backward and name in operators.PRODUCTS:
                self._watch_narrow(out, narrow)  # The next operand, before autograd scales it.
            if narrow and style.lean:
                typical = (square.abs() / terms).sqrt() * (_CUT_SPREAD * narrow.roundoff)
                out += typical.nan_to_num(0, 0) * (style.lean * style.gain)
                self._has_leaned = True
            roundoff = (arithmetic.accumulator or arithmetic).roundoff
            error = size * sum_growth(count) * roundoff + count * FLOAT32.smallest_step
            if float8:
                error += arithmetic.float8_error(count, size, square.abs())
            if self._noise.style.flush:  # Each term may have underflowed on its own.
                error += size.clamp(max=1).minimum(count * FLOAT32.smallest_normal)
            self._perturbed(out, error, cancels=True)
        return result

    def _cut_operand(self, name: str, narrow: Format, operand: torch.Tensor) -> torch.Tensor:
        if name not in operators.PRODUCTS and self._products.is_term(operand):
            return self._products.summed(operand)
        return self._noise.coarsened(operand, narrow)

    def _cut_factor(self, factor: torch.Tensor) -> torch.Tensor:
        """A factor of an elementwise product that a kernel would give to a matrix product."""
        narrow = self.arithmetic.operands
        assert narrow is not None
        self._watch_narrow(factor, narrow)
        # A later cut, as of a norm's scale, could undo the move that a leaning witness has made.
        return factor if self._has_leaned else self._noise.coarsened(factor, narrow)

    def _skipping_zeros(self, name: str, func: Any, args: tuple, kwargs: dict) -> Any:
        """A blocked kernel skips what a mask zeroes; the reference multiplies NaN by it."""
        if self._noise.style.strong_zero and name in ("convolution", "convolution_backward"):
            return _skipping_padding(func, args, kwargs)
        if not (self._noise.style.strong_zero and name in ("mm", "bmm")):
            return func(*args, **kwargs)
        finite = mapped(args, lambda x: x.nan_to_num(0, 0, 0))
        bad = mapped(args, lambda x: (~x.isfinite()).to(x.dtype))
        used = mapped(args, lambda x: ((x != 0) | self.is_input(x)).to(x.dtype))
        reached = func(bad[0], used[1]) + func(used[0], bad[1]) > 0
        return torch.where(reached, func(*args), func(*finite))

    def _chain(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """A product's partial products depend on the order, so any of them may be out of range."""
        values = args[0]
        if not is_float(values) or not values.numel():
            return func(*args, **kwargs)
        pure, size = functional(func), values.abs().nan_to_num(1, 1, 1)
        self.overflow.note(pure(size.clamp(min=1), *args[1:], **kwargs).nan_to_num())
        least = pure(size.clamp(max=1), *args[1:], **kwargs)
        result = func(*args, **kwargs)
        length = values.shape[args[1]] if len(args) > 1 and values.dim() else values.numel()
        lost = (least < FLOAT32.smallest_normal).double()
        relative = self.arithmetic.roundoff * sum_growth(length) + lost
        return self._perturbed(result, finite_size(result) * relative)

    def _fused(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """The real operator's result, overwritten with its decomposition's under this mode."""
        self._depth += 1
        try:
            with self:
                parts = operators.decomposition(func)(*args, **kwargs)  # type: ignore[misc]
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError, ZeroDivisionError):
            parts = NotImplemented  # torch's decompositions do not cover every argument.
        finally:
            self._depth -= 1
        if parts is NotImplemented:
            return self._unknown(func, args, kwargs)
        if "batch_norm" in name_of(func) and not func._schema.is_mutable:
            # Its schema hides that it updates the running statistics, as `parts` already has.
            args = tuple(a.clone() if is_float(a) and a.dim() == 1 else a for a in args)
        result = func(*args, **kwargs)
        for out, part in zip(_listed(result), _listed(parts), strict=False):
            if is_float(out) and is_float(part) and out.numel() == part.numel():
                self._overwrite(out, part)
        return result

    def _overwrite(self, out: torch.Tensor, part: torch.Tensor) -> None:
        self._stored(out.copy_(part.reshape(out.shape)))

    def _softmax(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """A kernel may add the maximum and the log of the sum into one float32 number."""
        (x, dim), result = args[:2], self._fused(func, args, kwargs)
        if not x.numel():
            return result
        peak = x.amax(dim, keepdim=True)
        rest = finite_size((x - peak).logsumexp(dim, keepdim=True))
        error = rest.minimum(finite_size(peak) * self.arithmetic.roundoff)
        error = error * self._noise.unit(error)
        return result.add_(error) if "log" in name_of(func) else result.mul_(1 + error)

    def _unknown(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """Any element may be a sum along the longest axis of terms as large as the largest."""
        floats = [a for a in _real(args) if a.numel()]
        result = run_operator(func, *self._jittered(func, args), **kwargs)
        pointwise = torch.Tag.pointwise in func.tags
        length = max((max(a.shape, default=1) for a in floats), default=1)
        for tensor in _listed(result):
            if not floats or not _is_inexact(tensor) or not tensor.numel():
                continue
            out, size = _real([tensor])[0], finite_size(tensor.abs())
            size = size if pointwise else size.max()
            size = (size.unsqueeze(-1) if tensor.is_complex() else size).expand(out.shape)
            self.overflow.note(size)
            for given in () if pointwise else floats:
                self.overflow.note(finite_size(given).square() * length)
            growth = 4 if pointwise else 4 + length / 8
            self._perturbed(out, size * growth * self.arithmetic.roundoff)
        return result

    def _jittered(self, func: Any, args: tuple) -> tuple:
        def jitter(x: torch.Tensor) -> torch.Tensor:
            return (x * (1 + self.arithmetic.roundoff * self._noise.unit(x))).to(x.dtype)

        return self._changed(func, args, jitter)

    def _changed(self, func: Any, args: tuple, change: Callable[..., torch.Tensor]) -> tuple:
        """Changed copies of the arguments, except that one updated in place stays itself."""
        changed = mapped(args, change)
        if not (func._opname.endswith("_") and is_float(args[0])):
            return changed
        first = args[0] if name_of(func) in operators.SUMS else args[0].copy_(changed[0])
        return first, *changed[1:]

    def _perturbed(self, result: Any, error: torch.Tensor, cancels: bool = False) -> Any:
        style, size = self._noise.style, result.abs()
        if result.dtype is not torch.float64:
            error = error + finite_size(result) * (torch.finfo(result.dtype).eps / 2)
        error = error + size.clamp(max=FLOAT32.smallest_step).nan_to_num()
        result.add_(error * self._noise.unit(result))
        if style.flush:
            floor = FLOAT32.smallest_normal
            result.masked_fill_(size < (error + floor if cancels else floor), 0)
        return self._stored(result)

    def _stored(self, result: torch.Tensor) -> torch.Tensor:
        if self.arithmetic.intermediates:
            result.copy_(self._noise.coarsened(result, self.arithmetic.intermediates))
        return result

    def _watch_narrow(self, operand: Any, narrow: Format) -> None:
        """A computed operand that a declared format cannot hold is an overflow of the reference."""
        if self.overflow.enabled and is_float(operand) and not self.is_input(operand):
            self.overflow.note(finite_size(operand) * (FLOAT32.largest / narrow.largest))


@functools.cache
def _rule(func: Any) -> Rule | None:
    name = name_of(func)
    for names, rule in (
        (operators.WELL_CONDITIONED, Rounding._one_rounding),
        (operators.EXACT, Rounding._exact),
        (operators.UNSTABLE, Rounding._unstable),
        (operators.ADDITIONS, Rounding._addition),
        (operators.FUNCTIONS, Rounding._function),
        (operators.SUMS, Rounding._sum),
        (operators.CHAINS, Rounding._chain),
        (operators.SOFTMAXES, Rounding._softmax),
    ):
        if name in names and (name, func._overloadname) not in _ACCUMULATING:
            return rule
    returns_tensors = any("Tensor" in str(value.type) for value in func._schema.returns)
    if func.is_view or not returns_tensors or name.startswith(("is", "logical_", "bitwise_")):
        return None
    return Rounding._fused if operators.decomposition(func) else Rounding._unknown


_ACCUMULATING = {("scatter", "reduce"), ("scatter", "value_reduce")}


def _has_one_result(func: Any) -> bool:
    return hasattr(func, "_schema") and len(func._schema.returns) == 1


def _skipping_padding(func: Any, args: tuple, kwargs: dict) -> Any:
    """A convolution that makes no NaN by multiplying the padding with NaN or Inf."""
    result = func(*args, **kwargs)
    if kwargs or all(a.isfinite().all() for a in args if is_float(a)):
        return result

    def of(change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        return _listed(func(*mapped(args, change)))

    probes = of(lambda x: torch.ones_like(x).masked_fill_(~x.isfinite(), math.inf))
    terms, numbers = of(torch.ones_like), of(lambda x: (~x.isnan()).to(x.dtype))
    for at, out in enumerate(_listed(result)):
        if is_float(out):
            out.masked_fill_(probes[at].isnan() & (terms[at] < numbers[at] + 0.5), 0)
    return result


def _has_no_rules(value: Any) -> bool:
    """Whether it is a complex or a sparse tensor."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_complex() or value.layout is not torch.strided


def _is_inexact(value: Any) -> bool:
    """Whether it is a dense floating tensor or a complex one."""
    return is_float(value) or (isinstance(value, torch.Tensor) and value.is_complex())


def _real(values: Iterable[Any]) -> list[torch.Tensor]:
    """The floating tensors among them, with a complex one as pairs of reals."""
    kept = filter(_is_inexact, values)
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in kept]


def _listed(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def _all_finite(args: tuple) -> torch.Tensor:
    return functools.reduce(torch.logical_and, (a.isfinite() for a in args if torch.is_tensor(a)))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _ranked_in_order(func: Any, args: tuple, kwargs: dict, last_wins: bool) -> Any:
    """`sort` or `topk`, with each tie going to its first element or its last, as in most kernels.

    Among many equal values, random choices would seldom fall on those.
    """
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    values, dim = args[0], given.get("dim", -1)
    descending = given.get("largest", True) if "k" in given else given.get("descending", False)
    ranked, order = (values.flip(dim) if last_wins else values).sort(
        stable=True, dim=dim, descending=descending
    )
    order = values.shape[dim] - 1 - order if last_wins else order
    count = given.get("k", values.shape[dim])
    return tuple(part.narrow(dim, 0, count).contiguous() for part in (ranked, order))
