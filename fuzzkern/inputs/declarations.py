"""The kinds of input that a harness can declare."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fuzzkern.errors import HarnessError
from fuzzkern.model.case import Scalar
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.shapes import split_shape

LOCAL = {"local": True}
"""Marks a field that holds the harness's own objects, and so stays in the worker."""


@dataclass(frozen=True)
class TensorInput:
    shape: tuple[str, ...]
    dtype: str | None = None
    range: tuple[float, float] | None = None
    finite: bool = False
    contiguous: bool = False
    optional: bool = False
    transform: Callable[[Any], Any] | None = field(default=None, metadata=LOCAL)
    derive: Callable[[Any, Mapping[str, int], int], Any] | None = field(
        default=None, metadata=LOCAL
    )
    """A transform that is also given the case's dims and seed."""
    parameter: bool = False
    """A module's state: always contiguous and aligned, and the same from one call to the next."""

    def admits(self, value: float) -> bool:
        if self.finite and not math.isfinite(value):
            return False
        return self.range is None or self.range[0] <= value <= self.range[1]


@dataclass(frozen=True)
class IndexInput:
    shape: tuple[str, ...]
    below: str
    also: tuple[int, ...] = ()
    dtype: str = "int64"
    contiguous: bool = False
    optional: bool = False


@dataclass(frozen=True)
class OffsetsInput:
    total: str
    segments: str | None = None
    dtype: str = "int32"
    optional: bool = False


@dataclass(frozen=True)
class ChoiceInput:
    labels: tuple[Scalar, ...]
    """What a case stores for each value."""
    values: tuple[Any, ...] = field(default=(), metadata=LOCAL)

    def position(self, label: Scalar) -> int | None:
        """Where the label stands. True, 1 and 1.0 are three different choices."""
        same = (type(own) is type(label) and own == label for own in self.labels)
        return next((index for index, found in enumerate(same) if found), None)


@dataclass(frozen=True)
class NumberInput:
    low: float
    high: float

    @property
    def integral(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


@dataclass(frozen=True)
class SizeInput:
    """Passes a size of the case as an int, for what no tensor's shape tells."""

    size: str


ArrayInput: TypeAlias = TensorInput | IndexInput
ScalarInput: TypeAlias = ChoiceInput | NumberInput
Input: TypeAlias = ArrayInput | OffsetsInput | ScalarInput | SizeInput


def tensor(
    shape: str,
    dtype: object = None,
    range: tuple[float, float] | None = None,
    finite: bool = False,
    contiguous: bool = False,
    optional: bool = False,
    transform: Callable[[Any], Any] | None = None,
) -> TensorInput:
    """A tensor, in the case's working dtype unless `dtype` fixes one.

    `transform` maps the float64 values to new ones before they are rounded to the dtype.
    """
    if transform is not None and not callable(transform):
        raise HarnessError(f"transform must be a function, not {transform!r}")
    return TensorInput(
        split_shape(shape),
        None if dtype is None else dtype_name(dtype),
        None if range is None else _interval("range", range),
        finite,
        contiguous,
        optional,
        transform,
    )


def gradient(
    range: tuple[float, float] | None = None,
    finite: bool = False,
    contiguous: bool = False,
    transform: Callable[[Any], Any] | None = None,
) -> TensorInput:
    """Limits on the upstream gradients, for `target(upstream=...)`."""
    return tensor("", range=range, finite=finite, contiguous=contiguous, transform=transform)


def indices(
    shape: str,
    below: str | int,
    also: Iterable[int] = (),
    dtype: object = "int64",
    contiguous: bool = False,
    optional: bool = False,
) -> IndexInput:
    """Integers in `[0, below)`, plus the values in `also`."""
    extra = tuple(also) if isinstance(also, Iterable) else (also,)
    if not all(isinstance(value, int) for value in extra):
        raise HarnessError(f"also must be a list of integers, not {also!r}")
    return IndexInput(
        split_shape(shape), _size(below), extra, dtype_name(dtype), contiguous, optional
    )


def offsets(
    total: str | int,
    segments: str | int | None = None,
    dtype: object = "int32",
    optional: bool = False,
) -> OffsetsInput:
    """Sorted boundaries from 0 to `total`. Their number is free unless `segments` ties it."""
    count = None if segments is None else _size(segments)
    return OffsetsInput(_size(total), count, dtype_name(dtype), optional)


def choice(*values: Any) -> ChoiceInput:
    """One of the values. The first is the ordinary one."""
    if not values:
        raise HarnessError("choice needs at least one value")
    return ChoiceInput(tuple(_label(value, index) for index, value in enumerate(values)), values)


def number(low: float, high: float) -> NumberInput:
    """A number from `low` to `high`: an int if both are ints, and otherwise a float."""
    low, high = _interval("number", (low, high))
    if math.isinf(low) or math.isinf(high):
        raise HarnessError("number needs finite bounds")
    return NumberInput(low, high)


def _size(size: str | int) -> str:
    axes = split_shape(str(size))
    if len(axes) != 1:
        raise HarnessError(f"expected one size, not {size!r}")
    return axes[0]


def _interval(what: str, bounds: object) -> tuple[float, float]:
    match bounds:
        case (int() | float() as low, int() | float() as high) if low <= high:
            return low, high
    raise HarnessError(f"{what} needs two numbers with low <= high, not {bounds!r}")


def _label(value: Any, index: int) -> Scalar:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    # An address would differ in the next process.
    return f"choice {index}" if " at 0x" in repr(value) else repr(value)
