"""Changes an input's recipe so that it holds the values which the solver chose.

| a variable's key, after the input's name | |
| --- | --- |
| `element`, position | one value, counted in row-major order |
| `summary`, one of `SUMMARIES` | a figure over all of them |
| `data`, any further words | a value that a kernel loads, it is not known from where |
| `count`, any further words | how many elements have that value |
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fuzzkern.fuzzer.expressions import Variable
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.lengths import LengthsInput
from fuzzkern.inputs.offsets import OffsetsInput
from fuzzkern.model.case import Case, Mark, Span, Values

KINDS = ("element", "summary", "data", "count")
SUMMARIES: dict[str, Callable[[np.ndarray], float]] = {
    **{"max": np.max, "min": np.min, "sum": np.sum, "mean": np.mean},
    "absmax": lambda values: np.abs(values).max(),
}
_MOST_MARKS, _MOST_LISTED = 8, 256


@dataclass
class _Wanted:
    """What one input is to hold."""

    elements: dict[int, float] = field(default_factory=dict)
    summaries: dict[str, float] = field(default_factory=dict)
    before: dict[str, float] = field(default_factory=dict)
    """What those summaries were."""
    data: list[float] = field(default_factory=list)
    count: int | None = None


def holders(case: Case, domain: Domain) -> list[str]:
    """The inputs of the case whose values can be set."""
    recipes, kinds = case.input_recipes(), (ArrayInput, LengthsInput, OffsetsInput)
    return [
        name
        for name, spec in domain.inputs.items()
        if isinstance(spec, kinds) and recipes[name] is not None and name not in case.same
    ]


def with_contents(
    case: Case, choice: Mapping[Variable, float], domain: Domain, rng: random.Random
) -> Case:
    """The case has its new dims already. Variables of other kinds are ignored."""
    by_input: dict[str, _Wanted] = {}
    for variable, value in choice.items():
        if variable.key[0] in KINDS:
            kind, name, which = variable.key[:3]
            wanted = by_input.setdefault(name, _Wanted())
            if kind == "element":
                wanted.elements[which] = value
            elif kind == "summary":
                wanted.summaries[which], wanted.before[which] = value, float(variable.now)
            elif kind == "count":
                wanted.count = int(value)
            else:
                wanted.data.append(value)
    for name, wanted in by_input.items():
        spec, recipe = domain.inputs[name], case.input_recipes()[name]
        if isinstance(spec, LengthsInput):
            count = min(spec.elements(case.dims), _MOST_LISTED)
            if spec.low is None or spec.high is None:  # Only a worker knows their values.
                lengths = list(itertools.islice(itertools.cycle(recipe), count))
            else:
                lengths = spec.values(recipe, case.dims)[:count]
            recipe = tuple(_listed(lengths, wanted, rng)) or recipe
        elif isinstance(spec, OffsetsInput):
            recipe = _cuts(spec, spec.boundaries(recipe, case.dims), wanted, rng)
        elif 0 not in (shape := domain.shape(name, case.dims)):
            values = _marked(recipe.values, shape, domain.array(name).numeric, wanted, rng)
            recipe = replace(recipe, values=values)
        case = case.with_recipe(name, recipe)
    return case


def _pinned(size: int, wanted: _Wanted, rng: random.Random) -> dict[int, int]:
    """Integers by position: the chosen elements, and places for the other values."""
    pinned = {at % size: int(value) for at, value in wanted.elements.items()}
    free = [at for at in rng.sample(range(size), size) if at not in pinned]
    copies = rng.choice((1, size // 2, size)) if wanted.count is None else wanted.count
    extremes = [
        wanted.summaries[how] for how in ("max", "absmax", "min") if how in wanted.summaries
    ]
    values = [*extremes, *wanted.data * copies]
    return pinned | dict(zip(free, map(int, values), strict=False))


def _listed(lengths: list[int], wanted: _Wanted, rng: random.Random) -> list[int]:
    if not lengths:
        return lengths
    summaries, pinned = wanted.summaries, _pinned(len(lengths), wanted, rng)
    low, high = summaries.get("min", 0), summaries.get("max", summaries.get("absmax", math.inf))
    lengths = [n if n < 0 else int(min(max(n, low), high)) for n in lengths]
    lengths = [pinned.get(at, length) for at, length in enumerate(lengths)]
    if "sum" in summaries or "mean" in summaries:
        total, high = (
            summaries.get("sum", summaries.get("mean", 0) * len(lengths)),
            min(high, 2**62),
        )
        for at in (at for at in range(len(lengths)) if at not in pinned):
            lengths[at] = int(min(max(lengths[at] + total - sum(lengths), low), high))
    return lengths


def _cuts(
    spec: OffsetsInput, bounds: list[int], wanted: _Wanted, rng: random.Random
) -> tuple[int, ...]:
    """The other boundaries move as far as the chosen ones need, to stay in order."""
    bounds[1:1] = [0] * (len(bounds) == 2 and not spec.segments)
    for at, value in sorted(_pinned(len(bounds), replace(wanted, count=1), rng).items()):
        if 0 < at < len(bounds) - 1:
            earlier, later = bounds[:at], bounds[at + 1 :]
            bounds = [*(min(b, value) for b in earlier), value, *(max(b, value) for b in later)]
    return tuple(bounds[1:-1][:_MOST_LISTED])


def _marked(
    values: Values, shape: tuple[int, ...], is_numeric: bool, wanted: _Wanted, rng: random.Random
) -> Values:
    size, summaries, marks = math.prod(shape), wanted.summaries, list(values.marks)

    def mark(value: float, box: tuple[Span, ...]) -> None:
        marks[:] = [*(each for each in marks if box and each.box != box), Mark(repr(value), box)]

    extremes = [how for how in ("max", "absmax", "min") if how in summaries]
    if extremes and not is_numeric:  # Indices have no scale, and depend on the dims.
        mark(sum(summaries[how] for how in extremes) // len(extremes), ())
    elif extremes:
        ratios = (abs(summaries[how] / (wanted.before[how] or 1)) for how in extremes)
        if (factor := min(ratios)) < 1:
            values = replace(values, scale=values.scale * factor, shift=values.shift * factor)
    for how, count in (("mean", 1), ("sum", size)):
        if how in summaries and is_numeric:
            change = (summaries[how] - wanted.before[how]) / count
            values = replace(values, shift=values.shift + change)
    for value in wanted.data:
        share = rng.choice((0, 0.5, 1, 1))
        box = [None if rng.random() < share else (rng.choice((0, 0, -1)), 1) for _ in shape]
        if wanted.count is not None and shape:
            box[0] = (int(shape[-1] > wanted.count), wanted.count)
        mark(value, tuple(box))
    free = (at for at in (size // 2, size // 3, *range(8)) if at not in wanted.elements)
    places = dict(zip(dict.fromkeys(free), (summaries[how] for how in extremes), strict=False))
    for at, value in (places | wanted.elements).items():
        indices = zip(np.unravel_index(at % size, shape), shape, strict=True)
        mark(value, tuple((int(index) - n * (at < 0), 1) for index, n in indices)[::-1])
    return replace(values, marks=tuple(marks[-_MOST_MARKS:]))
