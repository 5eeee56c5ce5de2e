"""Builds one tensor's values for a whole batch at once, bit for bit as single cases get them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from fuzzkern.harness.target import Target
from fuzzkern.inputs import build, dead
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import Operand
from fuzzkern.inputs.patterns import pattern
from fuzzkern.inputs.tensor import TensorInput
from fuzzkern.model.case import Case, Mark, Values
from fuzzkern.model.dtypes import FLOATS, dtype_name
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.outputs import zeroed

_ALONG_AN_AXIS = ("ramp", "cancel", "onehot")
_UNMARKED = 1.2345678901234567e-301
"""A value that no mark is drawn with."""


@dataclass(frozen=True)
class Varied:
    """A tensor whose values vary, as the structure built it."""

    name: str
    spec: ArrayInput
    operand: Operand
    seed: int
    mask: torch.Tensor | None = None
    """For an upstream gradient: it is zero outside its output's mask."""


class Bank:
    """The values of one tensor, with a row for each variant."""

    def __init__(self, varied: Varied, capacity: int) -> None:
        like = varied.operand.values
        self.varied, self._dtype = varied, dtype_name(like.dtype)
        self.rows = like.new_empty((capacity, *like.shape))
        """What the kernel gets."""
        self.wide = torch.empty_like(self.rows, dtype=torch.float64)
        """The values as they are drawn."""
        self.transformed = torch.empty_like(self.wide) if varied.spec.transform else self.wide

    def draw(self, recipes: Sequence[Values], seed_offsets: Sequence[int]) -> None:
        """Fills the first rows of `wide`, as `build.tensor_values` would."""
        spec, shape, device = self.varied.spec, self.wide.shape[1:], str(self.wide.device)
        groups = defaultdict[tuple[str, int], list[int]](list)
        for row, recipe in enumerate(recipes):
            groups[recipe.pattern, recipe.axis * (recipe.pattern in _ALONG_AN_AXIS)].append(row)
        order = [row for rows in groups.values() for row in rows]
        seeds = [self.varied.seed + seed_offsets[row] for row in order]
        rows, seed_column = self._uploaded([order, seeds], torch.int64)
        seed_column = seed_column.view(-1, *[1] * max(len(shape), 1))
        values, start = self.wide[: len(recipes)], 0
        for (kind, axis), members in groups.items():
            part = slice(start, start := start + len(members))
            values[rows[part]] = pattern(kind, tuple(shape), seed_column[part], axis, device)
        # Adding -0.0 changes nothing, whereas adding 0.0 would turn a -0.0 into 0.0.
        factors = [[r.scale for r in recipes], [r.shift or -0.0 for r in recipes]]
        scales, shifts = self._uploaded(factors, torch.float64).view(2, -1, *[1] * len(shape))
        values.copy_(build.within_range(values.mul_(scales).add_(shifts), spec, self._dtype))
        self._write_marks(values, [recipe.marks for recipe in recipes])

    def _write_marks(self, values: torch.Tensor, marks: Sequence[Sequence[Mark]]) -> None:
        """Writes each distinct mark once, and copies it to the rows that have it."""
        distinct = {mark: at for at, mark in enumerate(dict.fromkeys(chain(*marks)))}
        written = values.new_full((len(distinct), *values.shape[1:]), _UNMARKED)
        for mark, tensor in zip(distinct, written, strict=True):
            build.write_marks(tensor, [mark], self.varied.spec, self._dtype)
        for turn in range(max(map(len, marks))):
            due = [(row, distinct[own[turn]]) for row, own in enumerate(marks) if len(own) > turn]
            rows, picks = self._uploaded(due, torch.int64).T
            picked = written[picks]
            values[rows] = torch.where(picked == _UNMARKED, values[rows], picked)

    def finish(self, count: int) -> torch.Tensor | None:
        """Rounds `transformed` into `rows`. Returns the rows that a transform has made invalid."""
        varied, spec = self.varied, self.varied.spec
        values = build.rounded(self.transformed[:count], self._dtype, None, may_be_nan=True)
        invalid = None
        if spec.transform and spec.finite:
            invalid = ~build.is_declared(values, spec).reshape(count, -1).all(1)
        if varied.operand.dead is not None:
            values = dead.where(varied.operand.dead, varied.operand.values, values)
        if varied.mask is not None:
            values = zeroed(values, varied.mask.expand_as(values))
        self.rows[:count] = values
        return invalid

    def _uploaded(self, numbers: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(numbers, dtype=dtype).to(self.wide.device, non_blocking=True)


def varied_tensors(case: Case, seen: Observation) -> list[Varied]:
    """The floating tensors whose values can change while the rest of the call stays as it is.

    The case needs a recipe of its own for each upstream gradient.
    """
    domain, call, recipes = seen.target.domain, seen.call, case.recipes()
    fixed = {case.same.get(name, name) for name in _read_by_other_inputs(seen.target)}
    found = [
        Varied(name, domain.arrays[name], operand, case.seed_for(name))
        for name, operand in call.operands()
        if name in domain.arrays and name in recipes and name not in fixed
        if case.garbage.get(name) != "stale"  # That garbage is drawn from the tensor's seed.
    ]
    outputs = list(seen.expected.outputs)
    for position, operand in call.gradients.items():
        name, mask = f"upstream.{position}", seen.expected.masks.get(outputs[position])
        found.append(Varied(name, domain.upstream, operand, case.seed_for(name), mask))

    def can_vary(varied: Varied) -> bool:
        spec, recipe, values = varied.spec, recipes[varied.name], varied.operand.values
        is_special = spec.derive or spec.parameter or recipe.values.bits is not None
        repeats = recipe.layout.broadcast or recipe.values.tied or 0 in varied.operand.strides
        is_floating = values.numel() > 0 and dtype_name(values.dtype) in FLOATS
        return type(spec) is TensorInput and is_floating and not (is_special or repeats)

    return list(filter(can_vary, found))


def _read_by_other_inputs(target: Target) -> Iterator[str]:
    for spec in target.inputs.values():
        only_strides = isinstance(spec, TensorInput) and not spec.has_dead
        yield from () if only_strides else spec.needs
