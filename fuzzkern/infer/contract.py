"""The observed contract: which cases are inside it, and how any other departs from it.

Inside are ordinary values, in the example's layout and dtype, at any size of the declared dims.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.infer.declaration import Declaration
from fuzzkern.infer.targets import ObservedIndices
from fuzzkern.inputs.offsets import OffsetsInput
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.verdict import Violation

_REFUSALS = {("RUN-01", kind) for kind in ("exception", "exit", "assert", "memory")}


class Departure(NamedTuple):
    """One way in which a case is outside the contract."""

    kind: str
    name: str
    words: str
    undone: Case
    """The case without it."""


def is_refusal(violation: Violation) -> bool:
    """Whether the call failed loudly, as a kernel's does on what it does not support."""
    return (violation.gate, violation.kind) in _REFUSALS or violation.gate == "RES-02"


@dataclass(frozen=True)
class Contract:
    declaration: Declaration
    inside: Domain
    wider: Domain

    @property
    def ordinary(self) -> Case:
        return nominal_case(self.inside)

    def projected(self, case: Case) -> Case | None:
        """The nearest case inside the contract, if undoing each departure leads to one."""
        for _ in range(4 * len(self.wider.inputs) + 16):
            if not (departure := next(self.departures(case), None)):
                return case if self.inside.admits(case.dims) else None
            case = departure.undone
        return None

    def departures(self, case: Case) -> Iterator[Departure]:
        for name, dim in self.inside.dims.items():
            if (size := case.dims[name]) not in dim:
                kind = "empty" if not size else "large" if dim.high > 1 else "batch"
                words = f"{name}={size}" + ", where the example has 1" * (kind == "batch")
                yield Departure(
                    kind, name, words, case.with_dims({name: self._nearest(name, size)})
                )
        yield from self._of_the_call(case)
        for name, recipe in case.recipes().items():
            yield from self._of_an_array(name, recipe, case)
        for name, spec in self.wider.offsets.items():
            if isinstance(spec, OffsetsInput) and not self.declaration.inputs[name].may_be_empty:
                bounds = spec.boundaries(case.cuts[name] or (), case.dims)
                if len(set(bounds)) < len(bounds):
                    words = f"{name}={bounds}, with an empty segment"
                    yield Departure("segments", name, words, case.with_recipe(name, ()))

    def _nearest(self, name: str, size: int) -> int:
        return self.inside.dims[name].nearest(size) if size else self.inside.nominal[name]

    def _of_the_call(self, case: Case) -> Iterator[Departure]:
        def departure(kind: str, words: str, **undone: Any) -> Departure:
            return Departure(kind, "", words, replace(case, **undone))

        if case.dtype != (dtype := self.declaration.dtype):
            yield departure("dtype", f"dtype {case.dtype}", dtype=dtype)
        for second, first in case.same.items():
            yield departure("same", f"one tensor passed as both {first} and {second}", same={})
        if case.grad != self.inside.grad:
            words = f"only {', '.join(case.grad)}" if case.grad else "no input"
            yield departure("grad", f"{words} requiring gradients", grad=self.inside.grad)
        if case.grad and None in case.upstream:
            used = tuple(recipe or Recipe() for recipe in case.upstream)
            yield departure("unused", "an output that gets no gradient", upstream=used)

    def _of_an_array(self, name: str, recipe: Recipe, case: Case) -> Iterator[Departure]:
        spec, observed = self.wider.array(name), self.declaration.inputs.get(name)
        if observed and observed.held:
            return
        if recipe.layout != Layout():
            words = spec.describe(name, recipe, "strides", case)
            yield Departure("layout", name, words, case.with_layout(name, Layout()))
        if spec.floating and recipe.values != Values():
            marks = [float(mark.value) for mark in recipe.values.marks]
            kind = "values" if all(abs(mark) < float("inf") for mark in marks) else "nonfinite"
            words = spec.describe(name, recipe, "values", case)
            yield Departure(kind, name, words, case.with_values(name, Values()))
        elif isinstance(spec, ObservedIndices) and spec.repeats(recipe):
            undone = case.with_values(name, replace(recipe.values, pattern="normal"))
            yield Departure("repeats", name, f"{name} with repeated indices", undone)
