"""A call: concrete arguments for kernel and reference, built from a case or from tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fuzzkern.errors import HarnessError
from fuzzkern.harness.loading import describe
from fuzzkern.harness.target import Target
from fuzzkern.inputs import build
from fuzzkern.inputs.declarations import ChoiceInput, IndexInput, SizeInput, TensorInput
from fuzzkern.inputs.draw import boundaries
from fuzzkern.model import layouts
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.dtypes import dtype_name, is_float8
from fuzzkern.model.shapes import evaluate
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.memory import bits


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor argument. The kernel gets a copy of `values` with these strides and this offset."""

    values: torch.Tensor
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Operand:
        return cls(tensor.detach().contiguous(), tensor.stride(), int(tensor.storage_offset()))


UpstreamSource = Callable[[int, tuple[int, ...], torch.dtype], Operand | None]


@dataclass(frozen=True)
class Call:
    arguments: Mapping[str, Any]
    """An Operand for each tensor; the same object twice where one tensor is passed twice."""
    dtype: str
    device: str
    grad: tuple[str, ...]
    upstream: UpstreamSource
    """Gives an output's gradient from that output's position, shape and dtype."""
    config: int = 0
    seed: int = 0
    _made: dict[int, Operand | None] = field(default_factory=dict)

    def operands(self) -> Iterator[tuple[str, Operand]]:
        """Each distinct tensor, under its first name."""
        seen = set()
        for name, argument in self.arguments.items():
            if isinstance(argument, Operand) and argument not in seen:
                seen.add(argument)
                yield name, argument

    def bind(self, make: Callable[[str, Operand], torch.Tensor]) -> dict[str, Any]:
        """Keyword arguments, with each distinct operand turned into a tensor by `make`."""
        made = {operand: make(name, operand) for name, operand in self.operands()}
        return {n: made[a] if isinstance(a, Operand) else a for n, a in self.arguments.items()}

    def gradient(self, position: int, shape: Sequence[int], dtype: torch.dtype) -> Operand | None:
        if position not in self._made:
            self._made[position] = self.upstream(position, tuple(shape), dtype)
        return self._made[position]

    @property
    def gradients(self) -> dict[int, Operand]:
        """The upstream gradients that have been asked for so far."""
        return {position: made for position, made in self._made.items() if made is not None}

    @property
    def has_float8(self) -> bool:
        return any(is_float8(operand.values.dtype) for _, operand in self.operands())

    def mapped(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> Call:
        """The same call with other values in its floating inputs."""

        def changed(name: str, operand: Operand) -> Any:
            floating = operand.values.is_floating_point()
            return replace(operand, values=change(name, operand.values)) if floating else operand

        return replace(self, arguments=self.bind(changed))


def build_call(target: Target, case: Case, device: str) -> Call:
    domain = target.domain
    arguments: dict[str, Any] = {}
    for name, spec in domain.arrays.items():
        recipe, shape = case.tensors[name], domain.shape(name, case.dims)
        if name in case.same:
            arguments[name] = arguments[case.same[name]]
        elif recipe is None:
            arguments[name] = None
        elif isinstance(spec, IndexInput):
            arguments[name] = _indices(case, name, recipe, spec, shape, device)
        else:
            if name in target.inplace:  # Nobody may write to a broadcast tensor.
                recipe = replace(recipe, layout=replace(recipe.layout, broadcast=()))
            if spec.parameter:
                recipe = replace(recipe, layout=Layout())
            if spec.derive:
                spec = replace(spec, transform=_bound(spec.derive, case))
            dtype = spec.dtype or case.dtype
            arguments[name] = _tensor(recipe, spec, dtype, shape, case.seed_for(name), device)
    for name, offsets in domain.offsets.items():
        arguments[name] = None
        if (cuts := case.cuts[name]) is not None:
            bounds = boundaries(cuts, offsets, case.dims)
            made = torch.tensor(bounds, dtype=getattr(torch, offsets.dtype), device=device)
            arguments[name] = Operand.like(made)
    for name, scalar in domain.scalars.items():
        value = case.scalars[name]
        chosen = isinstance(scalar, ChoiceInput)
        arguments[name] = scalar.values[scalar.position(value) or 0] if chosen else value  # type: ignore[union-attr]
    for name, size in domain.inputs.items():
        if isinstance(size, SizeInput):
            arguments[name] = evaluate(size.size, case.dims)

    def upstream(position: int, shape: tuple[int, ...], dtype: torch.dtype) -> Operand | None:
        recipe = case.upstream[position % len(case.upstream)]
        seed = case.seed_for(f"upstream.{position}")
        if recipe is None:
            return None
        return _tensor(recipe, domain.upstream, dtype_name(dtype), shape, seed, device)

    ordered = {name: arguments[name] for name in domain.inputs}
    grad = tuple(n for n in case.grad if ordered[n] is not None and n not in case.same)
    # For a tensor passed twice autograd adds two gradients, and torch cannot add float8.
    twice = case.same.values()
    grad = tuple(n for n in grad if not (n in twice and is_float8(ordered[n].values.dtype)))
    return Call(ordered, case.dtype, device, grad, upstream, case.config, case.seed)


def redrawn(operand: Operand, spec: TensorInput, seed: int) -> torch.Tensor | None:
    """Other values that the spec's transform makes, if they fit the operand's strides."""
    values, last = operand.values, len(operand.strides) - 1
    broadcast = tuple(last - at for at, stride in enumerate(operand.strides) if not stride)
    recipe, dtype = Recipe(values=Values(tied=broadcast)), dtype_name(values.dtype)
    try:
        drawn = _tensor(recipe, spec, dtype, tuple(values.shape), seed, str(values.device)).values
    except Unrunnable:  # The transform refuses these values.
        return None
    first = drawn[tuple(slice(None if stride else 1) for stride in operand.strides)]
    return drawn if torch.equal(bits(first).expand(drawn.shape), bits(drawn)) else None


def _bound(derive: Callable[..., Any], case: Case) -> Callable[[Any], Any]:
    return lambda values: derive(values, case.dims, case.seed)


def _distinct_shape(
    strides: tuple[int, ...], shape: tuple[int, ...], values: Values
) -> tuple[int, ...]:
    """The shape without the axes along which the values repeat."""
    if all(strides) and not values.tied:
        return shape
    last = len(shape) - 1
    repeats = [not stride or last - at in values.tied for at, stride in enumerate(strides)]
    return tuple(min(size, 1) if own else size for size, own in zip(shape, repeats, strict=True))


def _indices(
    case: Case, name: str, recipe: Recipe, spec: IndexInput, shape: tuple[int, ...], device: str
) -> Operand:
    strides = layouts.strides(recipe.layout, shape)
    below, distinct = (
        evaluate(spec.below, case.dims),
        _distinct_shape(strides, shape, recipe.values),
    )
    values = build.index_values(recipe.values, spec, below, distinct, case.seed_for(name), device)
    return Operand(values.expand(shape), strides, recipe.layout.offset)


def _tensor(
    recipe: Recipe, spec: TensorInput, dtype: str, shape: tuple[int, ...], seed: int, device: str
) -> Operand:
    strides = layouts.strides(recipe.layout, shape)
    distinct = _distinct_shape(strides, shape, recipe.values)
    values = build.tensor_values(recipe.values, spec, dtype, distinct, seed, device).expand(shape)
    if spec.transform is not None:
        values = _transformed(values, spec)
        first = values[tuple(slice(size) for size in distinct)]
        if distinct != shape and not values.allclose(first.expand(shape), 0, 0, equal_nan=True):
            strides = layouts.strides(replace(recipe.layout, broadcast=()), shape)
    may_be_nan = bool(recipe.values.marks or spec.transform)
    values = build.rounded(values, dtype, recipe.values.bits, may_be_nan)
    if spec.transform is not None and spec.finite and not values.double().isfinite().all():
        raise Unrunnable("the transform gave NaN or Inf for a finite input")
    return Operand(values, strides, recipe.layout.offset)


def _transformed(values: torch.Tensor, spec: TensorInput) -> torch.Tensor:
    assert spec.transform is not None
    given = values.clone(memory_format=torch.contiguous_format)
    try:
        result = spec.transform(given)
    except Exception as error:
        raise Unrunnable(f"{describe(error, 'transform')} (in a transform)") from error
    if not isinstance(result, torch.Tensor) or result.shape != values.shape:
        raise HarnessError("a transform must return a tensor of the shape that it was given")
    return result.double()
