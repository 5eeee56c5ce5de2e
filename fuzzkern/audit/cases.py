"""The cases that every audit runs, those most likely to find a bug first. Most share one size,
since on a GPU every new size or dtype waits for the compiler."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.sizes import MAX_ELEMENTS
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import DrawContext, InputType
from fuzzkern.inputs.indices import IndexInput
from fuzzkern.inputs.lengths import LengthsInput
from fuzzkern.inputs.offsets import OffsetsInput
from fuzzkern.model.case import Case, Layout, Mark, Recipe, Values
from fuzzkern.model.dtypes import FLOATS, is_narrow
from fuzzkern.model.shapes import Dims, evaluate, names_in
from fuzzkern.synth.plan import Plan, holds
from fuzzkern.synth.skew import SKEWED_SEEDS

_FIRST, _LAST, _INSIDE = ((0, 1),) * 8, ((-1, 1),) * 8, ((5, 1),) * 8
_LONGEST = 2**17
_SECTION_ELEMENTS = 2**21
_STRUCTURES = ("ragged", "skewed", "short", "edges")
_RANDOM_STRUCTURES = 8


class Space(Protocol):
    """The cases that a pair has. `PairExecutor` is one."""

    plan: Plan
    domain: Domain

    def nearest(self, start: Dims, wanted: Dims) -> dict[str, int]:
        """The sizes `start`, with as many of those `wanted` as the reference accepts."""

    def completed(self, dims: Dims) -> dict[str, int]:
        """The sizes, with each free axis as long as `get_inputs` makes it."""

    def has_room(self, dims: Dims) -> bool:
        """Whether the reference's intermediates fit the memory cap at these sizes."""


def ordinary(plan: Plan, domain: Domain, dims: Dims) -> Case:
    """A case of normally distributed values, in the declared dtype and layout."""
    return replace(in_task(plan, nominal_case(domain), dims), grad=domain.grad * plan.backward)


def in_task(plan: Plan, case: Case, dims: Dims) -> Case:
    """The case's values at `dims`, in the declared dtype and layout."""
    orders = {n: tuple(a.order) for n, a in plan.arguments.items() if n not in plan.structure}
    tensors = {
        name: Recipe(Layout(order=orders.get(name, ())), recipe.values if recipe else Values())
        for name, recipe in case.tensors.items()
    }
    return replace(case, dims=dict(dims), dtype=plan.dtypes[0], tensors=tensors, same={})


def as_drawn(plan: Plan, case: Case) -> Case:
    for name in _free(plan):
        case = case.with_values(name, Values(plan.arguments[name].pattern))
    return case


def restructured(space: Space, case: Case, kind: str = "ragged") -> Case:
    """The case with other lengths, offsets and indices, in one of the ways of `_STRUCTURES`."""
    specs = _structure(space)
    # Beside equal indices, a mistake with an empty segment would rate as one of unusual values.
    segmented = {n: spec for n, spec in specs.items() if not isinstance(spec, IndexInput)}
    for name, spec in (segmented if kind == "skewed" and segmented else specs).items():
        case = case.with_recipe(name, _structures(spec, case.dims)[_STRUCTURES.index(kind)])
    return case


def first_sizes(space: Space) -> Iterator[dict[str, int]]:
    """The reduced size, then ones that a specialised kernel is likelier to take, then the largest.

    In those, each dim is at least a tile, or as declared if that is as small as a head or a page.
    Or else the parameters have their declared shapes, which a constructor may insist on.
    """
    plan = space.plan
    yield plan.reduced
    for tile, kept in ((16, 16), (128, 256)):
        wanted = {
            name: size if size <= kept else space.domain.dims[name].nearest(tile)
            for name, size in plan.declared.items()
            if not plan.sizes[name].axis
        }
        wanted |= {name: min(wanted[name], most) for name, most in plan.longest.items()}
        dims = space.nearest(plan.reduced, {n: max(wanted[n], plan.reduced[n]) for n in wanted})
        if _is_allowed(space, dims) and space.domain.elements(dims) < space.domain.elements(
            plan.largest
        ):
            yield dims
    axes = (axis for entry in plan.state.values() for axis in entry.shape)
    wanted = {name: plan.declared[name] for axis in axes for name in names_in(axis)}
    if any(plan.reduced[name] != size for name, size in wanted.items()):
        dims = space.nearest(plan.reduced, wanted)
        if _is_allowed(space, dims) and space.has_room(dims):
            yield dims
    yield plan.largest


def sections(space: Space, base: Dims) -> Iterator[tuple[str, dict[str, int]]]:
    """Yields each reduced dim, with sizes at which it is as declared and the others are small."""
    plan, domain = space.plan, space.domain
    for name in _largest_first(plan):
        size = plan.longest.get(name, plan.declared[name])
        if base[name] in (size, plan.declared[name]):
            continue
        dims = space.completed({**base, name: size})
        while domain.elements(dims) > _SECTION_ELEMENTS:
            halves = {n: domain.dims[n].nearest(max(dims[n] // 2, 2)) for n in _largest_first(plan)}
            if not (larger := [n for n in halves if n != name and halves[n] < dims[n]]):
                break
            largest = max(larger, key=dims.__getitem__)
            dims = space.completed(dims | {largest: halves[largest]})
        if domain.elements(dims) <= 2 * _SECTION_ELEMENTS and _is_allowed(space, dims):
            yield name, dims


def core(space: Space, base: Case, growth: float) -> Iterator[Case]:
    """Yields the cases without which there is no pass, however long they take.

    None has much more than `growth` times the work of `base`, or it could never be judged.
    """
    yield from core_values(space, base)
    plan, domain = space.plan, space.domain

    def is_affordable(dims: Dims) -> bool:
        return _work_ratio(space, dims, base.dims) <= growth and space.has_room(dims)

    for name, dims in itertools.islice(sections(space, base.dims), int(bool(_structure(space)))):
        long = _halved(space, dims, name, until=is_affordable)
        yield restructured(space, base.with_dims(long), "skewed")  # One segment has many tiles.
    workloads = [d for d in plan.workloads if _fits(space, d, base) and is_affordable(d)]
    for at in {0, len(workloads) // 2, len(workloads) - 1} if workloads else ():
        yield restructured(space, base.with_dims(workloads[at]))
    for sizes in (base.dims, dict.fromkeys(base.dims, 1)):
        for case in _resized(space, base, space.nearest(base.dims, _odd(space, sizes))):
            yield replace(case, grad=domain.grad)
    yield _laid_out(space, base, Layout(order=(1,), step=(2,)))
    yield from (replace(base, dtype=dtype) for dtype in plan.dtypes[1:2])


def core_values(space: Space, base: Case) -> Iterator[Case]:
    """Yields the first core cases: those that differ from `base` only in their values."""
    plan, domain = space.plan, space.domain
    yield as_drawn(plan, base)
    yield from (restructured(space, base, kind) for kind in _STRUCTURES)
    yield from (replace(base, seed=seed) for seed in SKEWED_SEEDS if plan.skews)
    for name, argument in plan.arguments.items():
        yield from (replace(base, scalars={**base.scalars, name: n}) for n in argument.numbers)
    for mode in plan.training[1:]:
        yield replace(base, scalars={**base.scalars, "training": mode})
    yield _everywhere(plan, base, Values(scale=2.0**7))
    yield _everywhere(plan, base, Values(shift=-4.0))  # A running maximum may start at 0.
    if is_narrow(base.dtype):  # Its budget for a dense sum is wide.
        yield _everywhere(plan, base, Values("sparse"))
        yield _with_values(base, _free(plan)[:1], Values("onehot", scale=-1.0))
    for name in _free(plan)[:1]:
        marks = (Mark("nan", _INSIDE), Mark("inf", _FIRST), Mark("-inf", _LAST))
        yield from (base.with_values(name, Values(marks=(mark,))) for mark in marks)
    for values in (Values("constant", scale=1e6), Values(scale=2.0**-20), Values(scale=0.0)):
        yield _everywhere(plan, base, values)
    for name in _free(plan)[:1]:  # Alone, since a sum of many is a normal number.
        lone = Mark(repr(_subnormal(base)), _INSIDE)
        yield _everywhere(plan, base, Values(scale=0.0)).with_values(
            name, Values(scale=0.0, marks=(lone,))
        )
    for scale in (2.0**4, 2.0**-6):  # Gates saturate, and decays near either end of their range.
        yield _with_values(base, _redrawn(plan), Values(scale=scale))
    trained = replace(restructured(space, base), grad=domain.grad)
    trained = replace(trained, scalars={**base.scalars, **_last_mode(plan)})
    yield from [trained, _everywhere(plan, trained, Values("sparse"))] if domain.grad else ()


def further(space: Space, base: Case, configs: int) -> Iterator[Case]:
    plan, domain, tiny = space.plan, space.domain, _subnormal(base)
    for position, (_, dims) in enumerate(sections(space, base.dims)):
        if plan.loops and position == 0:
            yield from _with_weak_decays(plan, base.with_dims(dims))
        # A long sum of normal values cancels, which hides missing terms inside its budget.
        yield restructured(space, as_drawn(plan, base.with_dims(dims)))
        yield base.with_dims(dims)
    for values in (
        *(Values(pattern) for pattern in ("sparse", "integers", "cancel")),
        *(Values(scale=2.0**power) for power in (-4, 3, -10, 13)),
        *(Values(shift=1e3), Values(shift=-1e3), Values("constant", scale=tiny)),
    ):
        yield _everywhere(plan, base, values)
    is_structured = bool(plan.structure) or plan.skews
    yield from itertools.islice(redraws(space, base), _RANDOM_STRUCTURES * is_structured)
    for name in _free(plan)[1:]:
        marks = (Mark("nan", _INSIDE), Mark("inf", _FIRST))
        yield from (base.with_values(name, Values(marks=(mark,))) for mark in marks)
    for name, spec in domain.scalars.items():
        for label in spec.labels[1:]:
            yield replace(base, scalars={**base.scalars, name: label})
    small = {name: dim.nearest(max(2, dim.low + 1)) for name, dim in domain.dims.items()}
    for name in _largest_first(plan):
        longest = plan.longest.get(name, 2 * plan.declared[name])
        longer = domain.dims[name].nearest(min(longest, _LONGEST) + 1)
        yield from _resized(space, base, space.completed(small | {name: longer}))
    yield _laid_out(space, base, Layout(order=(1,)))
    yield from (replace(base, dtype=dtype) for dtype in plan.dtypes[2:])
    yield from (replace(base, config=config) for config in range(1, configs))
    least = {name: dim.low for name, dim in domain.dims.items()}
    yield from _resized(space, base, space.completed(least))
    yield _laid_out(space, base, Layout(offset=1))
    for dims in plan.workloads:
        yield from _resized(space, base, dims)


def _with_weak_decays(plan: Plan, case: Case) -> Iterator[Case]:
    """A recurrence forgets its early steps, and so a kernel's loss of them, unless it hardly
    decays. Which draws make it so depends on the gate: softplus, sigmoid or a plain factor."""
    if names := _redrawn(plan):
        for values in (Values(shift=-6.0), Values(shift=6.0), Values(scale=2.0**-8)):
            yield _with_values(case, names, values)


def redraws(space: Space, base: Case) -> Iterator[Case]:
    """Yields, without end, the case with other ordinary values and with a random structure."""
    for seed in itertools.count(1):
        case, rng = replace(base, seed=seed), random.Random(seed)
        for name, spec in _structure(space).items():
            shape = spec.shape_at(base.dims) if isinstance(spec, IndexInput) else ()
            case = case.with_recipe(name, spec.generate(DrawContext(case, rng, (), (), shape)))
        yield case


def has_extreme_values(case: Case) -> bool:
    """Whether some tensor is scaled, shifted or marked, and not only of another pattern."""
    values = (recipe.values for recipe in case.recipes().values())
    return any(each != Values(each.pattern) for each in values)


def rescaled(plan: Plan, case: Case) -> Iterator[Case]:
    """Yields the case with smaller and larger values, as a larger tensor's extremes would be."""
    for factor in (1 / 4, 4):
        scaled = case
        for name in _free(plan):
            if recipe := case.tensors.get(name):
                values = replace(recipe.values, scale=recipe.values.scale * factor)
                scaled = scaled.with_values(name, values)
        yield scaled


def _work_ratio(space: Space, dims: Dims, base: Dims) -> float:
    """Roughly how many times the work at `base`: by elements, or by trips of a Python loop."""
    trips = [size / base[name] for name, size in dims.items() if space.plan.loops]
    return max([space.domain.elements(dims) / max(space.domain.elements(base), 1), *trips])


def _halved(space: Space, dims: Dims, name: str, until: Callable[[Dims], bool]) -> Dims:
    """The sizes, with one dim halved as often as that takes, or as the reference allows."""
    while not until(dims):
        half = space.nearest(dims, {name: space.domain.dims[name].nearest(dims[name] // 2)})
        if half[name] >= dims[name] or not _is_allowed(space, half):
            break
        dims = half
    return dims


def _structure(space: Space) -> dict[str, InputType]:
    kinds = (LengthsInput, OffsetsInput, IndexInput)
    return {name: spec for name, spec in space.domain.inputs.items() if isinstance(spec, kinds)}


def _structures(spec: InputType, dims: Dims) -> list[Any]:
    """The input's recipe for each of `_STRUCTURES`."""
    rng = random.Random(0)
    if isinstance(spec, LengthsInput):
        count = max(min(spec.elements(dims), 64), 1)
        high = min(
            spec.bounds(dims)[1], max(dims.values(), default=1) if spec.high is None else _LONGEST
        )
        high = min(high, 2 * evaluate(spec.total, dims) // count) if spec.total else high
        ragged = (high // 2 | 1, -2, *(rng.randint(0, max(high, 0)) for _ in range(count)))
        return [ragged[:count], (0, -1, 0), (1, 2, 3, -1), (65, 16, 33, 64, 17, 32, 129, 15)]
    if isinstance(spec, OffsetsInput):
        total, count = (
            evaluate(spec.total, dims),
            min(evaluate(spec.segments or "4", dims), 256) - 1,
        )
        cuts = [rng.randint(0, total) for _ in range(count)]
        skewed = [0, -1, *[total // 5] * count]  # Most segments are empty, and one is long.
        edges = itertools.accumulate(itertools.cycle((65, 16, 33, 64, 17, 32)))
        return [
            tuple(itertools.islice(each, count))
            for each in (cuts, skewed, itertools.count(1), edges)
        ]
    assert isinstance(spec, IndexInput)
    padding = tuple(Mark(repr(float(value)), _LAST[:1]) for value in spec.also[:1])
    ends = Mark("0.0", _FIRST), Mark(repr(float(evaluate(spec.below, dims) - 1)), _LAST)
    options = Values(marks=padding), Values("constant"), Values("integers"), Values(marks=ends)
    return [Recipe(values=values) for values in options]


def _subnormal(case: Case) -> float:
    return FLOATS[case.dtype].smallest_normal / 2


def _last_mode(plan: Plan) -> dict[str, bool]:
    return {"training": plan.training[-1]} if plan.training[1:] else {}


def _largest_first(plan: Plan) -> list[str]:
    """The dims that have a literal."""
    names = (name for name, size in plan.sizes.items() if not size.axis)
    return sorted(names, key=lambda name: -plan.declared[name])


def _free(plan: Plan) -> list[str]:
    return [n for n, arg in plan.arguments.items() if arg.shape is not None and not arg.derived]


def _redrawn(plan: Plan) -> list[str]:
    """The derived inputs in which the fuzzer's values replace a draw."""
    drawn = (n for n, a in plan.arguments.items() if a.draw is not None and a.role != "codes")
    return [name for name in drawn if name not in plan.structure]


def _everywhere(plan: Plan, case: Case, values: Values) -> Case:
    return _with_values(case, _free(plan) or _redrawn(plan), values)


def _with_values(case: Case, names: list[str], values: Values) -> Case:
    for name in names:
        case = case.with_values(name, values)
    return case


def _laid_out(space: Space, case: Case, layout: Layout) -> Case:
    for name in space.plan.arguments.keys() & case.tensors.keys():
        case = case.with_layout(name, space.domain.array(name).allowed_layout(layout))
    return case


def _odd(space: Space, dims: Dims) -> dict[str, int]:
    """Odd sizes, each a little past half of its size in `dims`, and no two the same."""
    found: dict[str, int] = {}
    for name, dim in space.domain.dims.items():
        size = max(dims[name] // 2 + 1, dim.low + 2) | 1
        while size in found.values():
            size += 2
        found[name] = dim.nearest(size)
    return found


def _is_allowed(space: Space, dims: Dims) -> bool:
    return space.domain.admits(dims) and holds(space.plan.where, dims)


def _fits(space: Space, dims: Dims, base: Case) -> bool:
    most = max(MAX_ELEMENTS, space.domain.elements(base.dims) * 5 // 4)
    return _is_allowed(space, dims) and space.domain.elements(dims) <= most


def _resized(space: Space, case: Case, dims: Dims) -> Iterator[Case]:
    if _fits(space, dims, case):
        yield case.with_dims(dims)
