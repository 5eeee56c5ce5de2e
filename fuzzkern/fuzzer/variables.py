"""The numbers of a case as variables, and the case that other values of them give.

| a variable's key | |
| --- | --- |
| `dim`, name | |
| `scalar`, name | a number, or the number for a choice's label |
| `dtype` | the number for the working dtype's name |
| `offset`, input; `pad` or `step`, input, axis | a part of a tensor's layout |
| `lane`, any further words | a lane of a block, which is no part of the case |

`fuzzer/contents.py` has those for the values of inputs.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.contents import with_contents
from fuzzkern.fuzzer.expressions import Expression, Variable, apply, constant, of
from fuzzkern.fuzzer.nominal import misfit
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.array import item_size
from fuzzkern.inputs.indices import IndexInput
from fuzzkern.inputs.lengths import LengthsInput
from fuzzkern.inputs.number import NumberInput
from fuzzkern.inputs.offsets import OffsetsInput
from fuzzkern.model.case import Case, Layout
from fuzzkern.model.dtypes import FLOATS, INTEGERS
from fuzzkern.model.formulas import named, number_for
from fuzzkern.model.shapes import evaluate

Key = tuple[Any, ...]
Elements = Mapping[str, np.ndarray]
"""The values of a case's tensors, by input."""

_ANY = 2.0**53
_LAYOUT_RANGES = {"pad": (0, 1024), "step": (1, 32), "offset": (0, 256)}


class _Size:
    """Lets `evaluate` build the expression for a size such as "2*D"."""

    def __init__(self, expression: Expression) -> None:
        self.expression = expression

    def _with(self, op: str, is_reflected: bool, other: Any) -> _Size:
        pair = self.expression, getattr(other, "expression", other)
        return _Size(apply(op, *(pair[::-1] if is_reflected else pair)))


for _op, _side in itertools.product(("add", "sub", "mul", "floordiv", "mod"), ("", "r")):
    setattr(_Size, f"__{_side}{_op}__", functools.partialmethod(_Size._with, _op, bool(_side)))


class Quantities:
    """What a launcher can read from a case's arguments, in terms of its variables."""

    def __init__(self, case: Case, domain: Domain, outputs: Sequence[Sequence[int]] = ()) -> None:
        """`outputs` has the shapes of the case's outputs, and so of its upstream gradients."""
        self._case, self._domain = case, domain
        self.all: dict[Key, Expression] = {}
        for name, dim in domain.dims.items():
            variable = Variable(
                ("dim", name), dim.low, dim.high, case.dims[name], True, dim.allowed
            )
            self.all[variable.key] = of(variable) if dim.low < dim.high else constant(dim.low)
        self._sizes: Any = {name: _Size(self.all["dim", name]) for name in domain.dims}
        self._choice(("dtype",), case.dtype, domain.dtypes)
        for name, spec in domain.scalars.items():
            key, now = ("scalar", name), case.scalars[name]
            if isinstance(spec, NumberInput):
                self.all[key] = of(
                    Variable(key, spec.low, spec.high, number_for(now), spec.integral)
                )
            else:
                self._choice(key, now, spec.labels)
        for name, each in domain.inputs.items():
            self.all |= {("size", t): self.size(t) for t in each.sizes() if t not in domain.dims}
            if case.tensors.get(name) is not None and name not in case.same:
                self._tensor(name, [self.size(axis) for axis in domain.arrays[name].shape])
        axes = {found.now: found for key, found in self.all.items() if key[0] in ("size", "dim")}
        for position, shape in enumerate(outputs):
            if (name := f"upstream.{position}") in case.recipes():
                self._tensor(name, [axes.get(size) or constant(size) for size in shape])

    def size(self, text: str) -> Expression:
        found: Any = evaluate(text, self._sizes)
        return found.expression if isinstance(found, _Size) else constant(found)

    def element(self, key: Key, now: float) -> tuple[Expression, list[Expression]]:
        """A variable for a value in an input, and the conditions for it to be a valid one."""
        spec = self._domain.inputs[key[1]]
        dtype = getattr(spec, "dtype", None) or self._case.dtype
        low, high = INTEGERS.get(dtype) or (-FLOATS[dtype].largest, FLOATS[dtype].largest)
        if key[0] == "summary" and key[2] in ("sum", "mean"):
            return of(Variable(key, -_ANY, _ANY, now, key[2] == "sum" and dtype in INTEGERS)), []
        if isinstance(spec, IndexInput):
            low, bound = min((0, *spec.also)), apply("sub", self.size(spec.below), 1)
        elif isinstance(spec, LengthsInput) and spec.high:
            low, bound = spec.bounds(self._case.dims)[0], self.size(spec.high)
        elif isinstance(spec, OffsetsInput):
            low, bound = 0, self.size(spec.total)
            if key[0] == "element" and key[2] in (0, -1):
                return bound if key[2] else constant(0), []
        else:
            least, most = getattr(spec, "range", None) or (low, high)
            return of(Variable(key, max(low, least), min(high, most), now, dtype in INTEGERS)), []
        largest = {v: np.float64(v.high) for v in bound.variables}
        value = of(Variable(key, low, max(bound.at(largest, {}), bound.now, low), now))
        return value, [apply("le", value, bound)]

    def _choice(self, key: Key, now: Any, labels: Any) -> None:
        allowed = tuple(sorted({_label_number(label) for label in labels}))
        variable = Variable(key, allowed[0], allowed[-1], _label_number(now), False, allowed)
        self.all[key] = of(variable) if len(allowed) > 1 else constant(variable.now)

    def _tensor(self, name: str, shape: Sequence[Expression]) -> None:
        case, spec, axes = self._case, self._domain.array(name), shape[::-1]
        layout, dtype = case.recipes()[name].layout, spec.dtype or case.dtype
        for start, end in itertools.combinations(range(len(axes) + 1), 2):
            if end - start > 1:
                self.all["product", name, start, end] = functools.reduce(
                    functools.partial(apply, "mul"), axes[start:end]
                )
        strides, offset = spec.placement(layout, tuple(int(axis.now) for axis in shape), dtype)
        self.all["offset", name] = of(Variable(("offset", name), *_LAYOUT_RANGES["offset"], offset))
        self.all["address", name] = apply("mul", self.all["offset", name], item_size(dtype))
        extent = constant(1)
        for axis in dict.fromkeys((*layout.order, *range(len(axes)))):
            if axis < len(axes) and axis not in layout.broadcast and axis != layout.far:
                stride = apply("mul", extent, self._gap("step", name, axis, layout))
                if stride.now == strides[-1 - axis]:
                    self.all["stride", name, axis] = stride
                size = apply("add", axes[axis], self._gap("pad", name, axis, layout))
                extent = apply("mul", stride, size)

    def _gap(self, kind: str, name: str, axis: int, layout: Layout) -> Expression:
        low, high = _LAYOUT_RANGES[kind]
        now = max((*getattr(layout, kind), *[0] * (axis + 1))[axis], low)
        probe = _with_gap(Layout(), kind, axis, 2)
        is_free = self._domain.array(name).allowed_layout(probe) == probe
        return of(Variable((kind, name, axis), low, high, now)) if is_free else constant(now)


def _label_number(label: Any) -> float:
    return named(label.removeprefix("torch.")) if type(label) is str else number_for(label)


def _with_gap(layout: Layout, kind: str, axis: int, value: int) -> Layout:
    gaps = [*getattr(layout, kind), *[0] * (axis + 1 - len(getattr(layout, kind)))]
    gaps[axis] = value
    changes: Any = {kind: tuple(gaps)}
    return replace(layout, **changes)


def assigned(
    case: Case, choice: Mapping[Variable, float], domain: Domain, rng: random.Random
) -> Case | None:
    """The case with these values, or None if the harness does not accept that."""
    for variable, value in choice.items():
        match variable.key:
            case _ if value == variable.now:
                pass
            case ("dim", name):
                case = case.with_dims({name: int(value)})
            case ("dtype",):
                case = replace(case, dtype=next(d for d in domain.dtypes if named(d) == value))
            case ("scalar", name):
                labels = (
                    each for each in domain.scalars[name].labels if _label_number(each) == value
                )
                case = case.with_recipe(
                    name, next(labels, int(value) if variable.integral else value)
                )
            case ("offset", name):
                case = case.with_layout(
                    name, replace(case.recipes()[name].layout, offset=int(value))
                )
            case ("pad" | "step" as kind, name, axis):
                layout = _with_gap(case.recipes()[name].layout, kind, axis, int(value))
                case = case.with_layout(name, layout)
    if not sizes.fits(domain, case.dims, case.scalars) or any(_sprawling(case, domain, choice)):
        return None
    case = with_contents(case, choice, domain, rng)
    return None if misfit(case, domain) else case


def _sprawling(case: Case, domain: Domain, choice: Mapping[Variable, float]) -> Iterator[bool]:
    """For each tensor whose gaps were chosen, whether they make it take too much memory."""
    for name in {v.key[1] for v in choice if v.key[0] in ("pad", "step")}:
        layout = case.recipes()[name].layout
        if name in domain.arrays:
            shape = domain.shape(name, case.dims)
            strides, _ = domain.arrays[name].placement(replace(layout, far=None), shape, "float32")
            yield max(map(math.prod, zip(strides, shape, strict=True))) > sizes.MAX_ELEMENTS
        else:  # An upstream gradient, whose shape is not known yet.
            yield math.prod(filter(None, (*layout.pad, *layout.step))) > _LAYOUT_RANGES["pad"][1]
