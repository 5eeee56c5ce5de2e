"""The set of cases that a target accepts: the part of a harness that can cross processes."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import InputType, from_json, input_name
from fuzzkern.inputs.scalar import ScalarInput
from fuzzkern.model.case import Scalar, tuples
from fuzzkern.model.shapes import Dim, Dims


@dataclass(frozen=True)
class Domain:
    dims: Mapping[str, Dim]
    dtypes: tuple[str, ...]
    inputs: Mapping[str, InputType]
    grad: tuple[str, ...]
    upstream: ArrayInput
    nominal: Dims
    """The dims of the ordinary case."""
    shareable: tuple[tuple[str, str], ...] = ()
    """Pairs of inputs for which one tensor can be passed."""
    where: Callable[[Mapping[str, Any]], bool] | None = field(default=None, compare=False)
    """Takes dims and the recipes of scalars. It is None outside the worker, which then answers
    "invalid" for a case that breaks it."""
    where_names: tuple[str, ...] = ()
    """The dims and scalar inputs that `where` names."""
    has_reference: bool = True
    has_ensures: bool = False
    """These two tell the supervisor which gates cannot apply."""

    def _stored_in(self, group: str) -> dict[str, Any]:
        return {name: spec for name, spec in self.inputs.items() if spec.stored_in == group}

    @cached_property
    def arrays(self) -> dict[str, ArrayInput]:
        return self._stored_in("tensors")

    @cached_property
    def all_arrays(self) -> dict[str, ArrayInput]:
        """`arrays`, and the declaration of the items of each list of arrays."""
        innermost = ((name, spec.innermost) for name, spec in self.inputs.items())
        return {name: spec for name, spec in innermost if isinstance(spec, ArrayInput)}

    @cached_property
    def offsets(self) -> dict[str, InputType]:
        return self._stored_in("cuts")

    @cached_property
    def scalars(self) -> dict[str, ScalarInput]:
        return self._stored_in("scalars")

    @cached_property
    def extras(self) -> dict[str, InputType]:
        return self._stored_in("extras")

    @cached_property
    def needs(self) -> dict[str, tuple[str, ...]]:
        """For each input, the inputs from which it is built."""
        return needed_inputs(self.inputs, self.dims)

    @cached_property
    def build_order(self) -> list[tuple[str, InputType]]:
        """The inputs as declared, except that each follows those that it needs."""
        order = graphlib.TopologicalSorter[str](dict.fromkeys(self.inputs, ()))
        for name, needed in self.needs.items():
            order.add(name, *needed)
        return [(name, self.inputs[name]) for name in order.static_order()]

    @cached_property
    def free_dims(self) -> list[str]:
        return [name for name, dim in self.dims.items() if dim.low < dim.high]

    @cached_property
    def where_scalars(self) -> list[str]:
        return [name for name in self.where_names if name not in self.dims]

    def array(self, name: str) -> ArrayInput:
        """The declaration for a name in `Case.recipes()`, which may be an upstream gradient's."""
        return self.all_arrays.get(input_name(name), self.upstream)

    def shape(self, name: str, dims: Dims) -> tuple[int, ...]:
        return self.all_arrays[input_name(name)].shape_at(dims)

    def elements(self, dims: Dims) -> int:
        return sum(spec.elements(dims) for spec in self.inputs.values())

    def admits(self, dims: Dims, scalars: Mapping[str, Scalar] | None = None) -> bool:
        """Whether the harness accepts these dims beside these scalars, or the nominal ones."""
        is_declared = all(dims[name] in dim for name, dim in self.dims.items())
        return is_declared and self.is_consistent(dims, scalars)

    def is_consistent(self, dims: Dims, scalars: Mapping[str, Scalar] | None = None) -> bool:
        """As `admits`, but a dim may have a size that is not declared, as in a tile."""
        known: Mapping[str, Any] = dims
        if self.where_scalars:
            usual = {name: self.scalars[name].nominal() for name in self.where_scalars}
            known = {**usual, **(scalars or {}), **dims}
        return all(spec.admits_dims(dims) for spec in self.inputs.values()) and (
            self.where is None or self.where(known)
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "dims": {name: (dim.low, dim.high, dim.allowed) for name, dim in self.dims.items()},
            "dtypes": self.dtypes,
            "inputs": {name: spec.to_json() for name, spec in self.inputs.items()},
            "grad": self.grad,
            "upstream": self.upstream.to_json(),
            "nominal": self.nominal,
            "shareable": self.shareable,
            "where_names": self.where_names,
            "has_reference": self.has_reference,
            "has_ensures": self.has_ensures,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Domain:
        return cls(
            {name: Dim(*tuples(list(dim))) for name, dim in data["dims"].items()},
            tuple(data["dtypes"]),
            {name: from_json(spec) for name, spec in data["inputs"].items()},
            tuple(data["grad"]),
            from_json(data["upstream"]),
            data["nominal"],
            tuple((first, second) for first, second in data["shareable"]),
            where_names=tuple(data.get("where_names", ())),
            has_reference=data.get("has_reference", True),
            has_ensures=data.get("has_ensures", False),
        )


def needed_inputs(
    inputs: Mapping[str, InputType], dims: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """Each input's `needs` without the dims, which win over inputs of the same name."""
    return {
        name: tuple(needed for needed in spec.needs if needed in inputs and needed not in dims)
        for name, spec in inputs.items()
    }
