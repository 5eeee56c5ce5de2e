"""The set of cases that a target accepts: the part of a harness that can cross processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from fuzzkern.inputs.declarations import (
    ArrayInput,
    ChoiceInput,
    IndexInput,
    Input,
    NumberInput,
    OffsetsInput,
    ScalarInput,
    SizeInput,
    TensorInput,
)
from fuzzkern.model.shapes import Dim, Dims, evaluate

_KINDS = {
    kind.__name__: kind
    for kind in (TensorInput, IndexInput, OffsetsInput, ChoiceInput, NumberInput, SizeInput)
}


@dataclass(frozen=True)
class Domain:
    dims: Mapping[str, Dim]
    dtypes: tuple[str, ...]
    inputs: Mapping[str, Input]
    grad: tuple[str, ...]
    upstream: TensorInput
    nominal: Dims
    twins: tuple[tuple[str, str], ...] = ()
    """Pairs of inputs for which one tensor can be passed."""
    where: Callable[[Dims], bool] | None = field(default=None, compare=False)
    """None outside the worker, which then answers "invalid" for dims that break it."""

    @cached_property
    def arrays(self) -> dict[str, ArrayInput]:
        return {n: i for n, i in self.inputs.items() if isinstance(i, TensorInput | IndexInput)}

    @cached_property
    def offsets(self) -> dict[str, OffsetsInput]:
        return {n: i for n, i in self.inputs.items() if isinstance(i, OffsetsInput)}

    @cached_property
    def scalars(self) -> dict[str, ScalarInput]:
        return {n: i for n, i in self.inputs.items() if isinstance(i, ChoiceInput | NumberInput)}

    @cached_property
    def free_dims(self) -> list[str]:
        return [name for name, dim in self.dims.items() if dim.low < dim.high]

    def shape(self, name: str, dims: Dims) -> tuple[int, ...]:
        return tuple([dims.get(axis) or evaluate(axis, dims) for axis in self.arrays[name].shape])

    def elements(self, dims: Dims) -> int:
        return sum(math.prod(self.shape(name, dims)) for name in self.arrays)

    def admits(self, dims: Dims) -> bool:
        if any(dims[name] not in dim for name, dim in self.dims.items()):
            return False
        for name, array in self.arrays.items():
            shape = self.shape(name, dims)
            if any(size < 0 for size in shape):
                return False
            if isinstance(array, IndexInput) and all(shape) and evaluate(array.below, dims) < 1:
                return False
        for offsets in self.offsets.values():
            if evaluate(offsets.total, dims) < 0 or evaluate(offsets.segments or "1", dims) < 1:
                return False
        return self.where is None or self.where(dims)

    def to_json(self) -> dict[str, Any]:
        return {
            "dims": {name: _plain(dim) for name, dim in self.dims.items()},
            "dtypes": self.dtypes,
            "inputs": {n: [type(i).__name__, _plain(i)] for n, i in self.inputs.items()},
            "grad": self.grad,
            "upstream": _plain(self.upstream),
            "nominal": self.nominal,
            "twins": self.twins,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Domain:
        return cls(
            {name: _build(Dim, dim) for name, dim in data["dims"].items()},
            tuple(data["dtypes"]),
            {name: _build(_KINDS[kind], own) for name, (kind, own) in data["inputs"].items()},
            tuple(data["grad"]),
            _build(TensorInput, data["upstream"]),
            data["nominal"],
            tuple((first, second) for first, second in data["twins"]),
        )


def _plain(spec: Any) -> dict[str, Any]:
    return {f.name: getattr(spec, f.name) for f in fields(spec) if not f.metadata.get("local")}


def _build(kind: Any, data: Mapping[str, Any]) -> Any:
    return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in data.items()})
