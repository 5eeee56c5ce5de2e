"""Fresh cases, mutations and crossover. A new mutation is one function and one row in a table."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuzzkern.fuzzer import sizes
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Dim, Domain
from fuzzkern.inputs.declarations import ArrayInput, ChoiceInput, IndexInput, Scalar, ScalarInput
from fuzzkern.inputs.draw import draw_cuts, vary_indices, vary_values
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.layouts import vary_layout
from fuzzkern.model.shapes import evaluate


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

    def spec(self, name: str) -> ArrayInput:
        return self.domain.arrays.get(name, self.domain.upstream)

    def shape(self, name: str, case: Case) -> tuple[int, ...]:
        """An upstream gradient's shape is a guess, taken from a recent case."""
        if name in self.domain.arrays:
            return self.domain.shape(name, case.dims)
        return self.rng.choice(self.output_shapes)

    def some_tensor(self, case: Case) -> str | None:
        names = list(case.recipes())
        return self.rng.choice(names) if names else None


Mutation = Callable[[Case, Context], Case]


def resize(case: Case, at: Context) -> Case:
    names = at.rng.sample(at.domain.free_dims, min(1, len(at.domain.free_dims)))
    return case.with_dims(sizes.redraw(at.domain, case.dims, names, at.integers, at.rng))


def nudge_size(case: Case, at: Context) -> Case:
    """Stays on the branch that a case has reached: a small step, a step that keeps a remainder, or
    one that keeps the difference or the ratio of several dims."""
    rng, free = at.rng, at.domain.free_dims
    if not free:
        return case
    names = rng.sample(free, min(rng.choice((1, 1, 2, len(free))), len(free)))
    size = case.dims[names[0]]
    step = rng.choice((1, 1, 2, size, size // 2, rng.choice(at.integers or [16])))
    factor, step = rng.choice(((1, step), (1, step), (1, -step), (rng.choice((2, 3, 5)), 0)))
    nudged = case.with_dims({name: case.dims[name] * factor + step for name in names})
    return nudged if sizes.fits(at.domain, nudged.dims) else case


def change_dtype(case: Case, at: Context) -> Case:
    return replace(case, dtype=at.rng.choice(at.domain.dtypes))


def change_layout(case: Case, at: Context) -> Case:
    if (name := at.some_tensor(case)) is None:
        return case
    layout = vary_layout(case.recipes()[name].layout, len(at.shape(name, case)), at.rng)
    if at.spec(name).contiguous:
        layout = Layout(offset=layout.offset)
    if case.is_far:
        layout = replace(layout, far=None)  # A GPU has to allocate the whole span of each.
    return case.with_layout(name, layout)


def change_values(case: Case, at: Context) -> Case:
    if (name := at.some_tensor(case)) is None:
        return case
    spec, old, shape = at.spec(name), case.recipes()[name].values, at.shape(name, case)
    if isinstance(spec, IndexInput):
        return case.with_values(name, vary_indices(old, spec, shape, at.rng))
    return case.with_values(name, vary_values(old, spec, case.dtype, shape, at.reals, at.rng))


def share_recipe(case: Case, at: Context) -> Case:
    """Gives other tensors one's values or layout: two inputs both -inf in the same row."""
    if (source := at.some_tensor(case)) is None:
        return case
    recipe, layouts = case.recipes()[source], at.rng.random() < 0.25
    for name in case.recipes():
        if type(at.spec(name)) is not type(at.spec(source)) or at.rng.random() < 0.3:
            continue
        if not layouts:
            case = case.with_values(name, recipe.values)
        elif name != source and not at.spec(name).contiguous:
            case = case.with_layout(name, replace(recipe.layout, far=None))
    return case


def calm(case: Case, at: Context) -> Case:
    """Without this, corpus entries would only ever gather NaNs and odd strides."""
    if (name := at.some_tensor(case)) is None:
        return case
    return at.rng.choice((case.with_values(name, Values()), case.with_layout(name, Layout())))


def change_scalar(case: Case, at: Context) -> Case:
    if not at.domain.scalars:
        return case
    name = at.rng.choice(list(at.domain.scalars))
    given = (*case.dims.values(), *case.scalars.values())
    related = [abs(own) for own in given if type(own) is int]
    value = _scalar(at.domain.scalars[name], at, related)
    return replace(case, scalars={**case.scalars, name: value})


def change_cuts(case: Case, at: Context) -> Case:
    cuts = {
        name: None
        if spec.optional and at.rng.random() < 0.25
        else draw_cuts(evaluate(spec.total, case.dims), at.rng)
        for name, spec in at.domain.offsets.items()
    }
    return replace(case, cuts=cuts) if cuts else case


def toggle_optional(case: Case, at: Context) -> Case:
    for name, spec in at.domain.arrays.items():
        if spec.optional and at.rng.random() < 0.5:
            case = case.with_recipe(name, Recipe() if case.tensors[name] is None else None)
    return case


def change_grad(case: Case, at: Context) -> Case:
    share = at.rng.choice((0.0, 0.5, 0.5, 0.5, 1.0))
    return replace(case, grad=tuple(name for name in at.domain.grad if at.rng.random() < share))


def split_upstream(case: Case, at: Context) -> Case:
    """Gives each of several outputs its own gradient, or none."""
    if len(at.output_shapes) < 2 or not case.grad:
        return case
    options = (*case.upstream, Recipe(), None)
    return replace(case, upstream=tuple(at.rng.choice(options) for _ in at.output_shapes))


def pass_twice(case: Case, at: Context) -> Case:
    if case.same or not at.domain.twins:
        return replace(case, same={})
    first, second = at.rng.choice(at.domain.twins)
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
    calm: Weights(0, 4, 1),
    change_scalar: Weights(0, 3, 6),
    change_cuts: Weights(0.95, 2, 4),
    pass_twice: Weights(0.05, 0.5, 0.2),
    change_config: Weights(1, 2, 1.5),
    reseed: Weights(1, 1, 0.2),
}


def fresh(at: Context) -> Case:
    """Most are odd in one or two ways only, so that one oddity does not mask another."""
    case = replace(
        nominal_case(at.domain),
        dims=sizes.fresh_dims(at.domain, at.integers, at.rng),
        scalars={name: _scalar(spec, at) for name, spec in at.domain.scalars.items()},
    )
    intensity = at.rng.choice((0.3, 1, 1, 2)) * math.sqrt(len(at.domain.arrays) or 1)
    for mutation, (rate, _, _) in MUTATIONS.items():
        if mutation in (change_layout, change_values):
            rate *= intensity
        for _ in range(int(rate + at.rng.random())):
            case = mutation(case, at)
    return case


def mutate(case: Case, at: Context) -> Case:
    return _stacked(
        case, at, [own.anywhere for own in MUTATIONS.values()], at.rng.choice((1, 2, 3))
    )


def step(case: Case, at: Context) -> Case:
    """Usually one change, which leaves most of the conditions that the case meets as they are."""
    weights = [own.frontier for own in MUTATIONS.values()]
    return _stacked(case, at, weights, at.rng.choice((1, 1, 1, 1, 2)))


def _stacked(case: Case, at: Context, weights: Sequence[float], wanted: int) -> Case:
    """Mutations that do not apply to this target do not count."""
    for mutation in at.rng.choices(list(MUTATIONS), weights, k=12):
        mutated = mutation(case, at)
        wanted -= mutated != case
        case = mutated
        if wanted == 0:
            break
    return case


def crossover(first: Case, second: Case, at: Context) -> Case:
    """Takes each dim, tensor and scalar from either parent."""

    def mixed(ours: dict, theirs: dict) -> dict:
        return {key: at.rng.choice((value, theirs[key])) for key, value in ours.items()}

    dims = mixed(dict(first.dims), dict(second.dims))
    return replace(
        at.rng.choice((first, second)),
        dims=dims if sizes.fits(at.domain, dims) else first.dims,
        tensors=mixed(dict(first.tensors), dict(second.tensors)),
        scalars=mixed(dict(first.scalars), dict(second.scalars)),
    )


def _scalar(spec: ScalarInput, at: Context, related: Sequence[int] = ()) -> Scalar:
    rng = at.rng
    if isinstance(spec, ChoiceInput):
        return rng.choice(spec.labels)
    if spec.integral:
        # An integer argument is mostly a size of some kind, and meets the same tests.
        sign = -1 if spec.high < 0 or (spec.low < 0 and rng.random() < 0.4) else 1
        low, high = sorted((sign * int(spec.low), sign * int(spec.high)))
        return sign * sizes.draw_size(Dim(max(low, 0), high), related, at.integers, rng)
    anywhere = rng.uniform(spec.low, spec.high)
    any_scale = rng.choice((spec.low, spec.high)) * 10 ** -rng.uniform(0, 8)
    constant = rng.choice(at.reals or [1])
    options = (spec.low, spec.high, 0, 1, -1, anywhere, anywhere, anywhere, any_scale, constant)
    return float(rng.choice([option for option in options if spec.low <= option <= spec.high]))
