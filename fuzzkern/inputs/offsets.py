"""`fk.offsets`. Its recipe is the cuts: the inner boundaries, in any order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fuzzkern.inputs.base import BuildContext, DrawContext, InputType, Operand
from fuzzkern.model.case import Case
from fuzzkern.model.dtypes import dtype_name
from fuzzkern.model.shapes import Dims, evaluate, one_size

Cuts = tuple[int, ...]
_EMPTY = " has an empty segment"


@dataclass(frozen=True)
class OffsetsInput(InputType[Cuts]):
    tag, aspect, stored_in = "offsets", "cuts", "cuts"

    total: str
    segments: str | None = None
    dtype: str = "int32"
    optional: bool = False

    def boundaries(self, cuts: Cuts, dims: Dims) -> list[int]:
        total = evaluate(self.total, dims)
        inner = [min(cut, total) if cut >= 0 else max(total + 1 + cut, 0) for cut in cuts]
        if self.segments:
            segments = evaluate(self.segments, dims)
            even = [total * index // segments for index in range(1, segments)]
            inner = [*inner, *even[len(inner) :]][: segments - 1]
        return [0, *sorted(inner), total]

    def sizes(self) -> Iterable[str]:
        return (self.total, self.segments or "1")

    def admits_dims(self, dims: Dims) -> bool:
        return evaluate(self.total, dims) >= 0 and evaluate(self.segments or "1", dims) >= 1

    def nominal(self) -> Cuts:
        return ()

    def mutate(self, recipe: Cuts, context: DrawContext) -> Cuts:
        """Draws all the cuts anew: with repeats for empty segments, and often at a tile's edge."""
        rng, total = context.rng, evaluate(self.total, context.case.dims)
        cuts: list[int] = []
        for _ in range(rng.choice((0, 1, 1, 2, 3, 4, 8, 20))):
            inside = rng.randint(0, total)
            tile = rng.choice((16, 32, 64))
            edge = max(inside // tile * tile + rng.choice((-1, 0, 0, 1)), 0)
            previous = rng.choice(cuts or [0])
            cuts.append(rng.choice((inside, inside, inside, edge, previous, previous + 1, -1)))
        return tuple(cuts)

    def shrink(self, recipe: Cuts) -> Iterable[Cuts]:
        return [(), *(recipe[:at] + recipe[at + 1 :] for at in range(len(recipe)))]

    def build(self, recipe: Cuts, context: BuildContext) -> Operand:
        import torch

        bounds, dtype = self.boundaries(recipe, context.case.dims), getattr(torch, self.dtype)
        return Operand.like(torch.tensor(bounds, dtype=dtype, device=context.device))

    def describe(self, name: str, recipe: Cuts, aspect: str, case: Case) -> str:
        bounds = self.boundaries(recipe, case.dims)
        return f"{name}={bounds}" + _EMPTY * (len(set(bounds)) < len(bounds))

    def forced_by_shape(self, name: str, recipe: Cuts, case: Case) -> str | None:
        words = self.describe(name, recipe, self.aspect, case)
        return words if not recipe and words.endswith(_EMPTY) else None


def offsets(
    total: str | int,
    segments: str | int | None = None,
    dtype: object = "int32",
    optional: bool = False,
) -> OffsetsInput:
    """Sorted boundaries from 0 to `total`. Their number is free unless `segments` ties it."""
    count = None if segments is None else one_size(segments)
    return OffsetsInput(one_size(total), count, dtype_name(dtype), optional)
