"""Builds the target that `fk.compare` fuzzes: the declared inputs, and those just outside them.

An input's ordinary recipe gives values and a layout like the example's. Other recipes are free of
what was inferred, so that one target serves the search inside the contract and outside it.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

import fuzzkern as fk
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.target import Target
from fuzzkern.infer.declaration import Declaration, Input
from fuzzkern.infer.pair import Pair
from fuzzkern.inputs.base import BuildContext, InputType, Operand
from fuzzkern.inputs.indices import IndexInput
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.case import Layout, Recipe, Values
from fuzzkern.model.dtypes import DEFAULT_DTYPES
from fuzzkern.model.shapes import Dim, Dims

_GRID_SIZE = 2**17
"""Outside the contract, dims pass the 65,535 at which two axes of a launch's grid end."""
_ORDINARY_ELEMENTS = 2**16
"""A larger example is too slow to be the case that others are compared with."""


@dataclass(frozen=True, kw_only=True)
class ObservedTensor(TensorInput):
    tag = "observed tensor"

    ordinary: TensorInput = field(compare=False)
    observed: Input = field(compare=False)
    example: Operand | None = None
    """If set, it is the only value."""

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        if self.example is not None:
            return replace(self.example, values=self.example.values.to(context.device))
        recipe = _in_observed_layout(recipe, self.observed)
        if recipe.values != Values():
            return super().build(recipe, context)
        values = Values(scale=self.observed.scale, shift=self.observed.shift)
        return self.ordinary.build(replace(recipe, values=values), context)


@dataclass(frozen=True, kw_only=True)
class ObservedIndices(IndexInput):
    tag = "observed indices"

    observed: Input

    def repeats(self, recipe: Recipe) -> bool:
        """Whether the recipe gives repeats where the example had none."""
        return self.observed.may_repeat and recipe.values.pattern in ("constant", "integers")

    def build(self, recipe: Recipe, context: BuildContext) -> Operand:
        spec = replace(self, unique=()) if self.repeats(recipe) else self
        return IndexInput.build(spec, _in_observed_layout(recipe, self.observed), context)


def _in_observed_layout(recipe: Recipe, observed: Input) -> Recipe:
    return replace(recipe, layout=observed.layout) if recipe.layout == Layout() else recipe


def target_of(pair: Pair, declaration: Declaration) -> Target:
    """Its domain is the wider one. `observed_domain` gives the contract's."""
    inputs = {
        name: _input(spec, pair.example.get(name)) for name, spec in declaration.inputs.items()
    }
    is_fixed = any(spec.held for spec in declaration.inputs.values())
    others = () if is_fixed or declaration.dtype == "float64" else DEFAULT_DTYPES
    terms = dict(declaration.terms)
    if isinstance(terms.get("out_dtype"), list):
        terms["out_dtype"] = tuple(terms["out_dtype"])
    declare = fk.target(
        name=pair.name,
        reference=pair.function("reference") if declaration.has_reference else None,
        inputs=inputs,
        dims=declaration.dims,
        dtypes=(declaration.dtype, *others),
        grad=declaration.grad,
        where=_evaluated(declaration.predicate or "None"),
        nominal=declaration.sizes[0],
        **terms,
    )
    target = declare(pair.function("kernel"))
    dims = {name: Dim(0, max(dim.high, _GRID_SIZE)) for name, dim in target.domain.dims.items()}
    nominal = halved(target.domain, target.domain.nominal, _ORDINARY_ELEMENTS)
    return replace(target, domain=replace(target.domain, dims=dims, nominal=nominal))


def observed_domain(target: Target, declaration: Declaration) -> Domain:
    """The dims and the dtype of the observed contract. A size that was 1 may have to be."""
    dims = {
        name: Dim(1, 1) if _is_one(name, declaration) else Dim(*bounds)
        for name, bounds in declaration.dims.items()
    }
    return replace(target.domain, dims=dims, dtypes=(declaration.dtype,))


def _is_one(dim: str, declaration: Declaration) -> bool:
    """Whether the dim is an axis of 1, and not a factor of 1, as in "2*D"."""
    shapes = [spec.arguments[0].strip('"').split() for spec in declaration.inputs.values()]
    return declaration.sizes[0][dim] == 1 and any(dim in shape for shape in shapes)


def halved(domain: Domain, start: Dims, elements: int) -> dict[str, int]:
    """The dims, of which the largest are halved until the inputs have so few elements."""
    dims = dict(start)
    while domain.elements(dims) > elements:
        names = sorted((name for name in dims if dims[name] > 1), key=lambda name: -dims[name])
        options = (dims | {name: dims[name] // 2} for name in names)
        if not (smaller := next(filter(domain.admits, options), None)):
            break
        dims = smaller
    return dims


def _input(observed: Input, example: Any) -> InputType:
    spec = _evaluated(str(observed))
    if observed.function == "indices":
        return ObservedIndices(**vars(spec), observed=observed)
    if observed.function != "tensor":
        return spec
    free = replace(spec, range=None, special=(), finite=False) if spec.floating else spec
    if observed.held:
        free = replace(free, parameter=True)
    held = Operand.like(example) if observed.held else None
    return ObservedTensor(**vars(free), ordinary=spec, observed=observed, example=held)


def _evaluated(source: str) -> Any:
    """The source is the inference's own: numbers, and names that `Arguments` has made safe."""
    return eval(source, {"fk": fk, "torch": torch})
