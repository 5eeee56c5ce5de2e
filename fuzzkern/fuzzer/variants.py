"""Value variants: cases that differ from a structure only in the values of its tensors."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuzzkern.harness.domain import Domain
from fuzzkern.inputs.base import DrawContext
from fuzzkern.model.case import Case, Mark, Recipe, Values

_KEY = "variants"
_ORDINARY = Recipe()
_INHERITED_SHARE = 0.25
"""Of variants that start from the structure's own values, and not from ordinary ones."""
_CHANGE_COUNTS = (2, 2, 2, 3, 4)
_USES_OF_A_CHANGE, _FEWEST_CHANGES = 4, 8
_MOST_MARKS = 3
_OCTAVES_A_CLASS = 4


class Variant(NamedTuple):
    seed_offset: int
    values: Mapping[str, Values]
    """By tensor. Those that vary and are left out get ordinary values."""
    classes: Sequence[str]
    """What is unusual in the values, such as "x nan" or "w ramp"."""


class _Change(NamedTuple):
    """How one tensor's values differ from ordinary ones."""

    name: str
    fields: Mapping[str, Any]
    marks: tuple[Mark, ...]
    classes: Sequence[str]

    @classmethod
    def of(cls, name: str, values: Values) -> _Change:
        ordinary = vars(_ORDINARY.values)
        fields = {key: value for key, value in vars(values).items() if value != ordinary[key]}
        return cls(name, fields, values.marks, [f"{name} {each}" for each in _classes(values)])


@dataclass(frozen=True)
class Batch:
    """Says which variants to draw. The same batch always gives the same variants."""

    structure: Case
    shapes: Mapping[str, tuple[int, ...]]
    """The tensors that vary, by the names that `Case.recipes` gives."""
    seed: int
    count: int
    reals: Sequence[float]
    """Constants from the target's code, to try as special values."""
    chances: Mapping[str, float]
    """For the classes of values that are to be rare: the chance that such a variant is kept."""

    def draw(self, domain: Domain) -> list[Variant]:
        """Each variant combines a few changes. These are drawn once, since drawing is slow."""
        rng, recipes = random.Random(self.seed), self.structure.recipes()
        own = (_Change.of(name, recipes[name].values) for name in self.shapes)
        inherited = [change for change in own if change.classes and self._keeps(change, rng)]
        changes = self._changes(domain, rng)
        variants = []
        for position in range(self.count):
            if position < len(changes):
                chosen = [changes[position]]
            else:
                chosen = inherited * (rng.random() < _INHERITED_SHARE)
                chosen += rng.choices(changes, k=rng.choice(_CHANGE_COUNTS))
            fields: dict[str, dict[str, Any]] = {}
            for change in chosen:
                held = fields.setdefault(change.name, {"marks": ()})
                held.update(change.fields, marks=(*held["marks"], *change.marks)[-_MOST_MARKS:])
            values = {name: Values(**held) for name, held in fields.items()}
            classes = [name for change in chosen for name in change.classes]
            variants.append(Variant(rng.getrandbits(20), values, classes))
        return variants

    def _changes(self, domain: Domain, rng: random.Random) -> list[_Change]:
        changes: list[_Change] = []
        names = list(self.shapes)
        while len(changes) < max(self.count // _USES_OF_A_CHANGE, min(self.count, _FEWEST_CHANGES)):
            name = rng.choice(names)
            context = DrawContext(self.structure, rng, (), self.reals, self.shapes[name])
            change = _Change.of(name, domain.array(name).mutate(_ORDINARY, context).values)
            if self._keeps(change, rng):
                changes.append(change)
        return changes

    def _keeps(self, change: _Change, rng: random.Random) -> bool:
        return rng.random() < min((self.chances.get(each, 1) for each in change.classes), default=1)

    def unchanged(self) -> Variant:
        """The variant that is the structure itself."""
        recipes = self.structure.recipes()
        return Variant(0, {name: recipes[name].values for name in self.shapes}, ())

    def case(self, variant: Variant) -> Case:
        """The ordinary case that builds the very tensors which the screen ran."""
        case, offsets = self.structure, dict(self.structure.seed_offsets)
        for name in self.shapes:
            case = case.with_values(name, variant.values.get(name, _ORDINARY.values))
            offsets[name] = (offsets.get(name, 0) + variant.seed_offset) % 2**32
        return replace(case, seed_offsets={name: k for name, k in offsets.items() if k})

    def dumps(self) -> str:
        """JSON that also reads as the structure's case."""
        fields = {name: value for name, value in vars(self).items() if name != "structure"}
        return json.dumps(self.structure.to_json() | {_KEY: fields})

    @classmethod
    def loads(cls, text: str | bytes) -> Batch | None:
        """Returns None for the JSON of a single case."""
        data = json.loads(text)
        if not (fields := data.get(_KEY)):
            return None
        shapes = {name: tuple(shape) for name, shape in fields["shapes"].items()}
        return cls(Case.from_json(data), **fields | {"shapes": shapes})


def _classes(values: Values) -> Iterator[str]:
    if values.pattern != "normal":
        yield values.pattern
    if values.scale != 1:
        yield f"scale {_size(values.scale)}"
    if values.shift:
        yield f"shift {_size(values.shift)}"
    for mark in values.marks:
        value = float(mark.value)
        yield _size(value) if value and math.isfinite(value) else mark.value


def _size(value: float) -> str:
    return f"2^{math.frexp(value)[1] // _OCTAVES_A_CLASS * _OCTAVES_A_CLASS}"
