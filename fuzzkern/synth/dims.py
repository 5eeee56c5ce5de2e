"""Infers a reference's free dims, by changing each integer literal and dry-running the model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fuzzkern.model.shapes import Dims, evaluate
from fuzzkern.synth.dry_run import DryRun
from fuzzkern.synth.plan import Size
from fuzzkern.synth.task import Task, Values
from fuzzkern.synth.written_lengths import fixed_dims

Shapes = dict[int | str, list[str]]
"""For each input by position, and for each parameter or buffer by path."""
_MOST_TIED = 4
_LEAST_SCALED = 8
"""Smaller numbers are mostly strides and windows, which divide a size by chance."""
_LARGEST_WINDOW = 32
_MOST_STEPS = 16
_FLOORS = (256, 128, 64, 32, 16, 8, 4, 2)
"""All dims reach each floor before any goes lower, so they stay multiples of a tile for longer."""
_GROUPS = 4
"""A dim that has to be a multiple keeps this many: a group of one hides most mistakes."""


def values_of(sizes: Mapping[str, Size], dims: Dims) -> Values:
    """The literals to replace so that the reference runs at `dims`."""
    changed = ((size, dims[name]) for name, size in sizes.items() if dims[name] != size.declared)
    return tuple(pair for size, value in changed for pair in size.values(value))


@dataclass
class Inference:
    task: Task
    tick: Callable[[], None]
    """Is called before each dry run."""
    frees_axes: bool = False
    """An input's axis that follows no formula becomes a dim. Otherwise its dims stay fixed."""

    def run(self, values: Values) -> DryRun:
        self.tick()
        return self.task.dry_run(values)

    def sizes(self, name: Callable[[str], str]) -> tuple[dict[str, Size], Shapes]:
        """Returns the free dims, and the shapes in terms of them. `name` makes a name unique."""
        found: dict[str, Size] = {}
        if (stated := self.task.stated_shapes) is not None:
            for at, literal in enumerate(self.task.literals):
                axis = self._limits(Size([at], literal.value, 1, 1))
                found[str(literal.name)] = replace(axis, low=axis.step)  # Others may shrink too.
            return found, stated
        taken: set[int] = set()
        for at, literal in enumerate(self.task.literals):
            if at not in taken and (size := self._size(at, taken)):
                taken.update(size.literals)
                named = (self.task.literals[position].name for position in size.literals)
                found[name(next(filter(None, named), f"size_{literal.value}"))] = size
        for fixed in fixed_dims(found, self.task.labels(), self.run(()), self._with):
            del found[fixed]
        while isinstance(fitted := self._shapes(found, name), str):
            del found[fitted]
        return found | fitted[0], fitted[1]

    def _size(self, first: int, taken: set[int]) -> Size | None:
        """The dim that the literal at `first` sets, with the literals tied to it; None if no
        dim."""
        literals, value = self.task.literals, self.task.literals[first].value
        if value == 1 and literals[first].name is None:
            return None  # As in `rand(K, 1)`, which is a vector.
        if "seed" in (literals[first].name or "").lower():
            return None
        alone = self.run(((first, 2 * value),))
        if alone.inputs and not self._is_size(alone, value):
            return None
        for size in self._ties(first, taken):
            run = self._with(size, 2 * size.declared)
            if not run.error and self._is_size(run, size.declared):
                return self._limits(size)
        return None

    def _ties(self, first: int, taken: set[int]) -> Iterator[Size]:
        """Yields the literal alone, then with equal ones, then with one multiple or divisor."""
        values = [literal.value for literal in self.task.literals]
        value = values[first]
        later = [at for at in range(first + 1, len(values)) if at not in taken]
        equal = [at for at in later if values[at] == value > 1]
        for count in range(_MOST_TIED):
            for others in itertools.islice(itertools.combinations(equal, count), 32):
                yield Size([first, *others], value, 1, 1)
        for at in later:
            (least, one), (most, other) = sorted([(value, first), (values[at], at)])
            if _LEAST_SCALED <= least < most and most % least == 0:
                if self.run(((at, 2 * values[at]),)).error:
                    yield Size([one, other], least, 1, 1, [1, most // least])

    def _is_size(self, doubled: DryRun, value: int) -> bool:
        """Whether it sets an input's axis or a parameter's width, as a stride does not."""
        before = self.run(()).shapes
        if doubled.shapes.keys() != before.keys():
            return False
        for key, shape in doubled.shapes.items():
            axes = list(zip(before[key], shape, strict=False))
            if isinstance(key, int) and any(new > old for old, new in axes):
                return True
            widths = axes if value > _LARGEST_WINDOW else axes[:2]
            if value > 1 and any(new == 2 * old for old, new in widths):
                return True
        return False

    def _with(self, size: Size, value: int) -> DryRun:
        return self.run(tuple(size.values(value)))

    def _limits(self, size: Size) -> Size:
        """Adds the least value and the step that the reference accepts."""

        def is_valid(value: int) -> bool:
            run = self._with(size, value)
            return not run.error and all(map(all, run.shapes.values()))

        declared = size.declared
        divisors = (n for n in range(1, min(declared, 4096) + 1) if declared % n == 0)
        tried = itertools.islice(divisors, _MOST_STEPS)
        step = next((n for n in tried if is_valid(declared + n)), declared)
        low, high = 0, 1
        while high * step < declared and not is_valid(high * step):
            low, high = high, min(2 * high, declared // step)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_valid(middle * step) else (middle, high)
        return replace(size, low=high * step, step=step)

    def _shapes(
        self, sizes: dict[str, Size], unique: Callable[[str], str]
    ) -> tuple[dict[str, Size], Shapes] | str:
        """The free axes, and each axis as a formula. Or else a dim that no formula fits."""
        declared = {name: size.declared for name, size in sizes.items()}
        samples: list[tuple[Dims, DryRun]] = []
        for name, size in sizes.items():
            for value in (2 * size.declared, size.declared + size.step, size.low):
                dims = declared | {name: value}
                samples.append((dims, self.run(values_of(sizes, dims))))
        shapes: Shapes = {}
        free: dict[tuple[int, ...], tuple[str, Size]] = {}
        for key, shape in self.run(()).shapes.items():
            shapes[key] = []
            for axis, length in enumerate(shape):
                seen = [
                    (dims, (*run.shapes.get(key, ()), *[-1] * len(shape))[axis])
                    for dims, run in samples
                    if not run.error
                ]
                moved = {
                    n: None for d, got in seen for n in d if got != length and d[n] != declared[n]
                }
                formula = _fitting([*moved], declared, length, seen)
                if formula is None and self.frees_axes and isinstance(key, int):
                    # At a dim's least value, `get_inputs` may run out of distinct cuts or pages.
                    roomy = [(d, got) for d, got in seen if all(d[n] >= declared[n] for n in d)]
                    grown = [
                        n
                        for n in moved
                        if any(d[n] > declared[n] and got != length for d, got in roomy)
                    ]
                    formula = _fitting(grown, declared, length, roomy) if grown else None
                if formula is None:
                    if not (self.frees_axes and isinstance(key, int)):
                        return next(iter(moved))
                    if (lengths := tuple(got for _, got in seen)) not in free:
                        size = Size([], length, 1, 1, axis=[key, axis])
                        free[lengths] = unique(f"size_{length}"), size
                    formula = free[lengths][0]
                shapes[key].append(formula)
        return dict(free.values()), shapes

    def smaller_sizes(
        self, sizes: dict[str, Size], batch: str = "", widths: Collection[str] = ()
    ) -> Iterator[tuple[dict[str, int], DryRun]]:
        """Yields ever smaller valid sizes, from the declared one. An odd size stays odd.

        The dim `batch` shrinks before others go below 128, since kernels seldom depend on it.
        `widths`, such as a head's, stay larger than the rest, since kernels tile them. A count of
        groups or blocks falls to 1 last, since that hides mistakes in indexing them.
        """
        dims = {name: size.declared for name, size in sizes.items()}
        yield dict(dims), self.run(())
        names = [name for name, size in sizes.items() if not size.axis]
        stages = [
            {name: max(floor, min(4 * floor, 64) * (name in widths)) for name in names}
            for floor in _FLOORS
        ]
        stages.insert(_FLOORS.index(64), {name: _GROUPS for name in names if name == batch})
        for floors in (*stages, last := dict.fromkeys(names, _FLOORS[-1])):
            stuck: set[str] = set()
            while larger := [n for n in floors if dims[n] >= 1.5 * floors[n] and n not in stuck]:
                name = max(larger, key=dims.__getitem__)
                size, now = sizes[name], dims[name]
                # Room for a few windows, where the reference needs one.
                least = _GROUPS * size.step if size.step > 1 else 2 * size.low - 1
                unit = math.lcm(size.step, math.gcd(now, floors[name]))
                smaller = -(-now // (2 * unit)) * unit | now % 2 * (size.step == 1)
                is_smaller = least <= smaller < now
                run = self.run(values_of(sizes, dims | {name: smaller}) if is_smaller else ())
                if run.error or not is_smaller or (floors is not last and self._loses_an_axis(run)):
                    stuck.add(name)
                else:
                    dims = with_free_axes(sizes, dims | {name: smaller}, run.inputs)
                    yield dict(dims), run

    def _loses_an_axis(self, run: DryRun) -> bool:
        """Whether some axis is 1 that is longer as declared."""
        declared = self.run(()).shapes
        pairs = (zip(declared.get(key, ()), now, strict=False) for key, now in run.shapes.items())
        return any(before > 1 == now for axes in pairs for before, now in axes)

    def nearest(self, sizes: dict[str, Size], start: Dims, wanted: Dims) -> dict[str, int]:
        """The sizes `start`, with as many of those `wanted` as the reference accepts."""
        dims = dict(start)
        for changes in (wanted, *({name: size} for name, size in wanted.items())):
            if not (run := self.run(values_of(sizes, {**dims, **changes}))).error:
                dims = with_free_axes(sizes, {**dims, **changes}, run.inputs)
                if changes is wanted:
                    break
        return dims


def with_free_axes(sizes: Mapping[str, Size], dims: Dims, inputs: list[Any]) -> dict[str, int]:
    """The dims, with each free axis as long as it is in the leaves `inputs`."""
    free = {name: size.axis for name, size in sizes.items() if size.axis}
    return {**dims, **{name: inputs[at].shape[axis] for name, (at, axis) in free.items()}}


def _fitting(
    names: list[str], declared: Dims, length: int, seen: list[tuple[Dims, int]]
) -> str | None:
    """A formula of these dims that gives the axis's `length` as declared, and each one `seen`."""
    for formula in _formulas(names, declared, length, seen):
        if all(evaluate(formula, dims) == got for dims, got in [*seen, (declared, length)]):
            return formula
    return None


def _formulas(
    names: list[str], declared: Dims, length: int, seen: list[tuple[Dims, int]]
) -> Iterator[str]:
    if not names:
        yield str(length)
        return
    product, value = "*".join(names), math.prod(declared[name] for name in names)
    if length:
        times, over = (term // math.gcd(length, value) for term in (length, value))
        yield f"{times}*" * (times > 1) + product + f"//{over}" * (over > 1)
    slopes = {
        name: (got - length) // declared[name]
        for name in names
        for dims, got in seen
        if dims[name] == 2 * declared[name]
    }
    rest = length - sum(slope * declared[name] for name, slope in slopes.items())
    terms = "".join(f"{slope:+}*{name}" for name, slope in slopes.items())
    linear = f"{max(rest, 0)}{terms}" + f"{rest}" * (rest < 0)
    yield linear.replace("+1*", "+").removeprefix("0+")
    if length:
        yield f"{product}//{max(value // length, 1)}"
    # A count of groups or pages, of which the last may be short.
    for whole, part in itertools.permutations(names, 2) if len(names) == 2 else ():
        yield from (f"{whole}//{part}", f"({whole}+{part}-1)//{part}")
    least = -(-value // length) if length else 2
    for group in range(max(least, 2), least + _MOST_STEPS):
        yield f"({product}+{group - 1})//{group}"
