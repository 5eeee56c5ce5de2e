"""Fresh cases, mutations and crossover. A new mutation is one function and one row in a table."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.fuzzer.scalars import within_where
from fuzzkern.harness.domain import Domain
from fuzzkern.inputs import garbage
from fuzzkern.inputs.base import DrawContext, input_name
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.layouts import vary_layout


@dataclass
class Context:
    """What mutations draw on. Shapes and configs are learned as the target runs."""

    domain: Domain
    rng: random.Random
    integers: Sequence[int] = ()
    """Constants harvested from the target's code."""
    reals: Sequence[float] = ()
    output_shapes: Sequence[tuple[int, ...]] = ((64, 64),)
    config_count: int = 1
    read_elements: Callable[[Case], Mapping[str, Any]] = lambda case: {}
    """Builds a case's tensors as flat arrays, or gives none if that would take long."""

    @cached_property
    def any_scalars(self) -> Domain:
        """The domain for drawing dims before scalars: without a `where` that needs both."""
        return replace(self.domain, where=None) if self.domain.where_scalars else self.domain

    def drawing(self, case: Case, shape: tuple[int, ...] = ()) -> DrawContext:
        return DrawContext(case, self.rng, self.integers, self.reals, shape)

    def shape(self, name: str, case: Case) -> tuple[int, ...]:
        """An upstream gradient's shape is a guess, taken from a recent case."""
        if input_name(name) in self.domain.all_arrays:
            return self.domain.shape(name, case.dims)
        return self.rng.choice(self.output_shapes)

    def some_tensor(self, case: Case) -> str | None:
        names = list(case.recipes())
        return self.rng.choice(names) if names else None


Mutation = Callable[[Case, Context], Case]


def resize(case: Case, at: Context) -> Case:
    names = at.rng.sample(at.domain.free_dims, min(1, len(at.domain.free_dims)))
    dims = sizes.redraw(at.domain, case.dims, names, at.integers, at.rng, case.scalars)
    return case.with_dims(dims)


def nudge_size(case: Case, at: Context) -> Case:
    """Changes dims in a way that tends to keep the branches taken: by a small step, by one that
    keeps a remainder, or by one that keeps the difference or the ratio of several dims."""
    rng, free = at.rng, at.domain.free_dims
    if not free:
        return case
    names = rng.sample(free, min(rng.choice((1, 1, 2, len(free))), len(free)))
    size = case.dims[names[0]]
    step = rng.choice((1, 1, 2, size, size // 2, rng.choice(at.integers or [16])))
    factor, step = rng.choice(((1, step), (1, step), (1, -step), (rng.choice((2, 3, 5)), 0)))
    nudged = case.with_dims({name: case.dims[name] * factor + step for name in names})
    return nudged if sizes.fits(at.domain, nudged.dims, case.scalars) else case


def change_dtype(case: Case, at: Context) -> Case:
    return replace(case, dtype=at.rng.choice(at.domain.dtypes))


def change_layout(case: Case, at: Context) -> Case:
    if (name := at.some_tensor(case)) is None:
        return case
    if (lender := at.domain.array(name).strides_of) in case.recipes() and at.rng.random() < 0.8:
        name = str(lender)  # Only the offset is its own.
    spec, rank = at.domain.array(name), len(at.shape(name, case))
    layout = vary_layout(case.recipes()[name].layout, rank, at.rng, len(spec.dense))
    layout = spec.allowed_layout(layout)
    if case.is_far or name != input_name(name):  # Several items of a list may share a recipe.
        layout = replace(layout, far=None)  # A GPU has to allocate the whole span of each.
    return case.with_layout(name, layout)


def change_values(case: Case, at: Context) -> Case:
    if (name := at.some_tensor(case)) is None:
        return case
    if at.domain.array(name).has_dead and at.rng.random() < 0.3:
        return garbage.redrawn(case, {name: at.domain.array(name)}, at.rng)
    recipe, drawing = case.recipes()[name], at.drawing(case, at.shape(name, case))
    return case.with_recipe(name, at.domain.array(name).mutate(recipe, drawing))


def share_recipe(case: Case, at: Context) -> Case:
    """Copies one tensor's values or layout to others, so that two are -inf in the same row, say."""
    if (source := at.some_tensor(case)) is None:
        return case
    recipe, layouts = case.recipes()[source], at.rng.random() < 0.25
    for name in case.recipes():
        if at.domain.array(name).tag != at.domain.array(source).tag or at.rng.random() < 0.3:
            continue
        if not layouts:
            case = case.with_values(name, recipe.values)
        elif name != source and not (spec := at.domain.array(name)).contiguous:
            case = case.with_layout(name, spec.allowed_layout(replace(recipe.layout, far=None)))
    return case


def reset_tensor(case: Case, at: Context) -> Case:
    """Resets one tensor's values or layout, or the corpus would only gather NaNs and strides."""
    if (name := at.some_tensor(case)) is None:
        return case
    return at.rng.choice((case.with_values(name, Values()), case.with_layout(name, Layout())))


def change_other_input(case: Case, at: Context) -> Case:
    """Mutates one input that is neither an array nor offsets."""
    if not (specs := at.domain.scalars | at.domain.extras):
        return case
    name = at.rng.choice(list(specs))
    if (recipe := case.input_recipes()[name]) is None:
        changed = case.with_recipe(name, specs[name].generate(at.drawing(case)))
    else:
        changed = case.with_recipe(name, specs[name].mutate(recipe, at.drawing(case)))
    return within_where(at.domain, at.drawing(changed)) or case


def change_cuts(case: Case, at: Context) -> Case:
    for name, spec in at.domain.offsets.items():
        absent = spec.optional and at.rng.random() < 0.25
        case = case.with_recipe(name, None if absent else spec.generate(at.drawing(case)))
    return case


def toggle_optional(case: Case, at: Context) -> Case:
    for name, spec in (at.domain.arrays | at.domain.extras).items():
        if spec.optional and at.rng.random() < 0.5:
            absent = case.input_recipes()[name] is None
            case = case.with_recipe(name, spec.nominal() if absent else None)
    return case


def change_grad(case: Case, at: Context) -> Case:
    share = at.rng.choice((0.0, 0.5, 0.5, 0.5, 1.0))
    return replace(case, grad=tuple(name for name in at.domain.grad if at.rng.random() < share))


def split_upstream(case: Case, at: Context) -> Case:
    """Gives each of several outputs its row gradient, or none."""
    if len(at.output_shapes) < 2 or not case.grad:
        return case
    options = (*case.upstream, Recipe(), None)
    return replace(case, upstream=tuple(at.rng.choice(options) for _ in at.output_shapes))


def pass_twice(case: Case, at: Context) -> Case:
    if case.same or not at.domain.shareable:
        return replace(case, same={})
    first, second = at.rng.choice(at.domain.shareable)
    return replace(case, same={second: first})


def change_config(case: Case, at: Context) -> Case:
    return replace(case, config=at.rng.randrange(at.config_count)) if at.config_count > 1 else case


def reseed(case: Case, at: Context) -> Case:
    return replace(case, seed=at.rng.getrandbits(24))


class Weights(NamedTuple):
    fresh: float
    """How many times a fresh case gets the mutation, on average."""
    anywhere: float
    """Its weight on any corpus entry."""
    frontier: float
    """Its weight on an entry deep in the code, where the next branch is the aim."""


MUTATIONS: dict[Mutation, Weights] = {
    change_dtype: Weights(0.8, 2, 1.5),
    resize: Weights(0, 12, 14),
    nudge_size: Weights(0, 4, 6),
    toggle_optional: Weights(0.8, 1, 1),
    change_grad: Weights(0.25, 1, 1),
    split_upstream: Weights(0.3, 1, 0.5),
    change_layout: Weights(0.45, 4, 3),
    change_values: Weights(1.1, 10, 3),
    share_recipe: Weights(0.15, 2, 0.3),
    reset_tensor: Weights(0, 4, 1),
    change_other_input: Weights(0, 3, 6),
    change_cuts: Weights(0.95, 2, 4),
    pass_twice: Weights(0.05, 0.5, 0.2),
    change_config: Weights(1, 2, 1.5),
    reseed: Weights(1, 1, 0.2),
}


def fresh(at: Context) -> Case:
    """A new random case. Most have only one or two aspects, so that none masks another."""
    nominal = nominal_case(at.domain)
    case = replace(nominal, dims=sizes.fresh_dims(at.any_scalars, at.integers, at.rng))
    drawing = at.drawing(case)
    scalars = {name: spec.generate(drawing) for name, spec in at.domain.scalars.items()}
    case = within_where(at.domain, at.drawing(replace(case, scalars=scalars))) or nominal
    drawing = at.drawing(case)
    extras = {name: spec.generate(drawing) for name, spec in at.domain.extras.items()}
    tensors = {
        name: spec.first_recipe(at.drawing(case, spec.shape_at(case.dims)))
        for name, spec in at.domain.arrays.items()
    }
    case = replace(case, tensors=tensors, extras=extras)
    case = garbage.redrawn(case, at.domain.arrays, at.rng)
    intensity = at.rng.choice((0.3, 1, 1, 2)) * math.sqrt(len(at.domain.arrays) or 1)
    for mutation, (rate, _, _) in MUTATIONS.items():
        if mutation in (change_layout, change_values):
            rate *= intensity
        for _ in range(int(rate + at.rng.random())):
            case = mutation(case, at)
    return case


def mutate(case: Case, at: Context) -> Case:
    """The case with one to three mutations."""
    weights = [row.anywhere for row in MUTATIONS.values()]
    return _stacked(case, at, weights, at.rng.choice((1, 2, 3)))


def step(case: Case, at: Context) -> Case:
    """Mutates a frontier entry, usually once, so that it still takes most of the same branches."""
    weights = [row.frontier for row in MUTATIONS.values()]
    return _stacked(case, at, weights, at.rng.choice((1, 1, 1, 1, 2)))


def _stacked(case: Case, at: Context, weights: Sequence[float], wanted: int) -> Case:
    """Applies random mutations until `wanted` of them have changed the case."""
    for mutation in at.rng.choices(list(MUTATIONS), weights, k=12):
        mutated = mutation(case, at)
        wanted -= mutated != case
        case = mutated
        if wanted == 0:
            break
    return case


def neighbours(case: Case, at: Context) -> Iterator[Case]:
    """The case with one change of each kind that is not a number. Some may not be valid."""
    domain = at.domain
    yield from (replace(case, dtype=dtype) for dtype in domain.dtypes)
    yield from (replace(case, config=config) for config in range(min(at.config_count, 8)))
    yield from (replace(case, grad=grad) for grad in ((), *((name,) for name in domain.grad)))
    for name, recipe in case.input_recipes().items():
        spec = domain.inputs[name]
        yield from (case.with_recipe(name, label) for label in spec.labels)
        if spec.optional:
            yield case.with_recipe(name, spec.nominal() if recipe is None else None)
    for name in case.recipes():
        yield from (case.with_layout(name, each) for each in domain.array(name).simple_layouts())
    yield from (replace(case, same={second: first}) for first, second in domain.shareable)


def crossover(first: Case, second: Case, at: Context) -> Case:
    """Takes each dim, tensor and scalar from either parent."""

    def mixed(ours: Mapping, theirs: Mapping) -> dict:
        return {key: at.rng.choice((value, theirs[key])) for key, value in ours.items()}

    dims = mixed(first.dims, second.dims)
    child = replace(
        at.rng.choice((first, second)),
        dims=dims if sizes.fits(at.any_scalars, dims) else first.dims,
        tensors=mixed(first.tensors, second.tensors),
        scalars=mixed(first.scalars, second.scalars),
        extras=mixed(first.extras, second.extras),
    )
    return within_where(at.domain, at.drawing(child)) or first
