"""`fk.list_of`: a list of inputs of one kind, such as an optimiser's parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuzzkern.errors import HarnessError
from fuzzkern.inputs import base, ragged
from fuzzkern.inputs.array import ArrayInput
from fuzzkern.inputs.base import BuildContext, Declaration, DrawContext, InputType, item_name
from fuzzkern.inputs.coded import CodedInput
from fuzzkern.inputs.draw_size import draw_size
from fuzzkern.inputs.ragged import Holder
from fuzzkern.model.case import Case, Layout, Recipe
from fuzzkern.model.layouts import vary_layout
from fuzzkern.model.names import unknown
from fuzzkern.model.shapes import Dim, Dims, evaluate, names_in, one_size, split_shape

MAX_LENGTH = 1024
_MOST_RECIPES = 16
"""Longer lists repeat their items' recipes, which keeps a stored case short."""
_LENGTH, _RAGGED = "list length", "ragged"


class ListRecipe(NamedTuple):
    """A stored case gives it back as a plain tuple."""

    length: int | None
    """None where a dim decides it."""
    items: tuple[Any, ...]
    """The items' recipes, repeated if the list is longer."""
    sizes: ragged.Sizes = ()


@dataclass(frozen=True)
class ListInput(InputType[tuple]):
    tag = "list"

    item: InputType
    length: tuple[int, int] | str
    ragged: tuple[str, ...] = ()
    """The dims in which items differ."""
    holders: tuple[Holder, ...] = ()

    @property
    def floating(self) -> bool:
        return self.item.floating

    @property
    def innermost(self) -> InputType:
        return self.item

    def sizes(self) -> Iterable[str]:
        tied = [self.length] if isinstance(self.length, str) else []
        return (*self.item.sizes(), *tied, *self.ragged)

    def linked(self, name: str, declaration: Declaration) -> InputType:
        lists = {n: s for n, s in declaration.inputs.items() if isinstance(s, ListInput)}
        holders = []
        for dim in self.ragged:
            first, sizes = next(n for n in lists if dim in lists[n].ragged), declaration.dims[dim]
            holders.append((dim, None if first == name else first, sizes.low, sizes.allowed))
        item = self.item.linked(name, declaration)
        if item.needs:
            raise HarnessError(f"input {name!r}: a list's item cannot depend on another input")
        return replace(self, item=item, holders=tuple(holders))

    def check(self, name: str, dtypes: Collection[str]) -> None:
        self.item.check(name, dtypes)

    def admits_dims(self, dims: Dims) -> bool:
        return 0 <= self._longest(dims) <= MAX_LENGTH and self.item.admits_dims(dims)

    def requirement(self) -> str:
        return f"{self.item.requirement()}, and a length from 0 to {MAX_LENGTH:,}"

    def elements(self, dims: Dims) -> int:
        return self._longest(dims) * self.item.elements(dims)

    def _longest(self, dims: Dims) -> int:
        return evaluate(self.length, dims) if isinstance(self.length, str) else self.length[1]

    def items(self, recipe: tuple, case: Case) -> list[tuple[Any, Case]]:
        """Each item's recipe, and the case with that item's dims."""
        length, items, sizes = recipe
        items = tuple(map(_near, items))
        return [
            (items[at % len(items)], case.with_dims(ragged.dims_of(at, self.holders, sizes, case)))
            for at in range(self._longest(case.dims) if length is None else length)
        ]

    def nominal(self) -> tuple:
        length = None if isinstance(self.length, str) else Dim(*self.length).nearest(1)
        return ListRecipe(length, (self.item.nominal(),))

    def generate(self, context: DrawContext) -> tuple:
        rng, recipe = context.rng, self._with_new_length(ListRecipe(*self.nominal()), context)
        if rng.random() < 0.85:
            recipe = self._with_new_sizes(recipe, context)
        if isinstance(self.item, ArrayInput):
            drawing = context._replace(shape=self.item.shape_at(context.case.dims))
            recipe = recipe._replace(items=(self.item.first_recipe(drawing),))
        else:
            count = min(len(self.items(recipe, context.case)), _MOST_RECIPES) or 1
            return recipe._replace(items=tuple(self.item.generate(context) for _ in range(count)))
        for _ in range(rng.choice((0, 0, 1, 1, 2))):
            recipe = self._with_changed_item(recipe, context)
        return recipe

    def mutate(self, recipe: tuple, context: DrawContext) -> tuple:
        changes = [self._with_changed_item] * 3
        changes += [self._with_new_length] * (recipe[0] is not None)
        changes += [self._with_new_sizes] * any(holder is None for _, holder, *_ in self.holders)
        return context.rng.choice(changes)(ListRecipe(*recipe), context)

    def _with_new_length(self, recipe: ListRecipe, context: DrawContext) -> ListRecipe:
        if isinstance(self.length, str):
            return recipe
        length = draw_size(Dim(*self.length), (), context.integers, context.rng)
        return recipe._replace(length=length)

    def _with_new_sizes(self, recipe: ListRecipe, context: DrawContext) -> ListRecipe:
        count = len(self.items(recipe, context.case))
        return recipe._replace(sizes=ragged.drawn(self.holders, count, context))

    def _with_changed_item(self, recipe: ListRecipe, context: DrawContext) -> ListRecipe:
        """Changes one item's recipe, and sometimes gives it to all of them."""
        rng, items = context.rng, self.items(recipe, context.case)[:_MOST_RECIPES]
        if not items:
            return recipe
        at, recipes = rng.randrange(len(items)), [each for each, _ in items]
        recipes[at] = self._mutated(recipes[at], context._replace(case=items[at][1]))
        return recipe._replace(items=(recipes[at],) if rng.random() < 0.4 else tuple(recipes))

    def _mutated(self, recipe: Any, context: DrawContext) -> Any:
        item, rng = self.item, context.rng
        if item.optional and (recipe is None or rng.random() < 0.25):
            return item.nominal() if recipe is None else None
        if not isinstance(item, ArrayInput):
            return item.mutate(recipe, context)
        shape = item.shape_at(context.case.dims)
        if rng.random() < 0.7:
            return item.mutate(recipe, context._replace(shape=shape))
        layout = vary_layout(recipe.layout, len(shape), rng, len(item.dense))
        return _near(replace(recipe, layout=item.allowed_layout(layout)))

    def shrink(self, recipe: tuple) -> Iterator[tuple]:
        given, nominal = ListRecipe(*recipe), ListRecipe(*self.nominal())
        yield from (given._replace(items=nominal.items), given._replace(sizes=()))
        yield given._replace(length=nominal.length)
        yield from (given._replace(items=(item,)) for item in given.items)
        for at in range(max(len(given.items), ragged.count(given.sizes))):
            yield self._without(given, at)
        for at, item in enumerate(given.items):
            yield from (_with_item(given, at, simpler) for simpler in self._simpler(item))

    def _without(self, recipe: ListRecipe, at: int) -> ListRecipe:
        """The later items move up by one. Where a dim decides the length, that can then shrink."""
        length, items, sizes = recipe
        if length is not None:
            length = max(length - 1, self.nominal()[0]) if length else 0
        return ListRecipe(length, items[:at] + items[at + 1 :] or items, ragged.without(sizes, at))

    def _simpler(self, recipe: Any) -> Iterator[Any]:
        if recipe is None:
            yield self.item.nominal()
            return
        if isinstance(recipe, Recipe):
            for field, default in vars(Layout()).items():
                yield replace(recipe, layout=replace(recipe.layout, **{field: default}))
        yield from self.item.shrink(recipe)

    def reduce(self, recipe: tuple) -> Iterator[tuple]:
        given = ListRecipe(*recipe)
        if given.length:
            least = self.nominal()[0]
            shorter = (length for length in (given.length // 2, given.length - 1) if length > least)
            yield from (given._replace(length=length) for length in shorter)
        yield from (given._replace(sizes=sizes) for sizes in ragged.smaller(given.sizes))
        for at, item in enumerate(given.items):
            options = () if item is None else self.item.reduce(item)
            yield from (_with_item(given, at, option) for option in options)

    def build(self, recipe: tuple, context: BuildContext) -> list[Any]:
        built = []
        for at, (item, case) in enumerate(self.items(recipe, context.case)):
            case = case.with_dims(ragged.admitted(case.dims, self.holders, context))
            inner = context._replace(name=item_name(context.name, at), case=case)
            absent = item is None and self.item.optional
            built.append(None if absent else self.item.build(item, inner))
        return built

    def misfit(self, name: str, recipe: Any) -> str | None:
        match recipe:
            case (length, (_, *_) as items, sizes) if ragged.is_valid(sizes):
                free = None if isinstance(self.length, str) else Dim(*self.length)
                if (type(length) is int and length in free) if free else length is None:
                    if isinstance(self.item, ArrayInput):
                        if not all(item is None or isinstance(item, Recipe) for item in items):
                            return f"the items of {name} need the recipes of tensors"
                    reasons = (
                        self.item.misfit(item_name(name, at), item)
                        for at, item in enumerate(items if self.item.stored_in else ())
                    )
                    return next(filter(None, reasons), None)
        return f"the harness does not allow {name}={recipe!r}"

    def aspects(self, recipe: tuple, case: Case) -> Iterable[str]:
        items = self.items(recipe, case)
        found = [_LENGTH] * (recipe[0] != self.nominal()[0])
        found += [_RAGGED] * bool(self._uneven(items, case))
        return dict.fromkeys([*found, *(a for item in items for a in self._item_aspects(*item))])

    def _item_aspects(self, recipe: Any, case: Case) -> Iterable[str]:
        absent = recipe is None and self.item.optional
        return ["absent item"] if absent else self.item.aspects(recipe, case)

    def _uneven(self, items: list[tuple[Any, Case]], case: Case) -> dict[str, list[int]]:
        """The items' sizes in the dims that this list holds, unless they are all the case's."""
        held = (dim for dim, holder, *_ in self.holders if holder is None)
        sizes = {dim: [each.dims[dim] for _, each in items] for dim in held}
        return {dim: found for dim, found in sizes.items() if set(found) - {case.dims[dim]}}

    def describe(self, name: str, recipe: tuple, aspect: str, case: Case) -> str:
        items = self.items(recipe, case)
        if aspect == _LENGTH:
            return f"{name} of length {len(items)}"
        if aspect == _RAGGED:
            sizes = (f"{dim}={found}" for dim, found in self._uneven(items, case).items())
            return f"the items of {name} having {' and '.join(sizes)}"
        having = [at for at, item in enumerate(items) if aspect in self._item_aspects(*item)]
        named = {item_name(name, at): items[at] for at in having[:3]}
        if len(having) == len(items) > 1 and len(recipe[1]) == 1:
            named = {f"each of {name}": items[0]}
        return "; ".join(
            f"{label}=None" if item is None else self.item.describe(label, item, aspect, its_case)
            for label, (item, its_case) in named.items()
        )

    def literal(self, recipe: tuple, argument: Any) -> str:
        recipes = recipe[1]
        texts = (self.item.literal(recipes[at % len(recipes)], x) for at, x in enumerate(argument))
        return f"[{', '.join(texts)}]"

    def from_literal(self, value: Any) -> Any:
        return list(map(self.item.from_literal, value)) if type(value) in (list, tuple) else value

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"item": self.item.to_json()}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> InputType:
        return super().from_fields({**fields, "item": base.from_json(fields["item"])})


def _near(item: Any) -> Any:
    """The recipe without strides past 2^31, which would take gigabytes for each item."""
    is_far = isinstance(item, Recipe) and item.layout.far is not None
    return replace(item, layout=replace(item.layout, far=None)) if is_far else item


def _with_item(recipe: ListRecipe, at: int, item: Any) -> ListRecipe:
    return recipe._replace(items=(*recipe.items[:at], item, *recipe.items[at + 1 :]))


def list_of(
    item: InputType, length: tuple[int, int] | int | str = (1, 8), ragged: str = ""
) -> ListInput:
    """A list of `item`s. `length` is inclusive bounds, or a size such as "L" that lists can share.

    In the dims that `ragged` names, each item has its own size, up to the case's. Lists that name
    the same dim agree in it, item by item.
    """
    if not isinstance(item, InputType):
        raise HarnessError(f"list_of needs an input such as fk.tensor(...), not {item!r}")
    if isinstance(item, ListInput | CodedInput) or item.needs or getattr(item, "has_dead", False):
        raise HarnessError(
            "a list's item cannot be a list, be quantised, have dead elements or depend on another"
            " input. fk.derived can return a list that is built from others"
        )
    match length:
        case (int() as low, int() as high) if type(length) is tuple and 0 <= low <= high:
            bounds: tuple[int, int] | str = (low, high)
        case int() as high if high >= 0:
            bounds = (high, high)
        case str():
            bounds, high = one_size(length), 0
        case _:
            raise HarnessError(f"length needs (low, high), a number or a dim, not {length!r}")
    if high > MAX_LENGTH:
        raise HarnessError(f"a list may have at most {MAX_LENGTH:,} items, not {high:,}")
    dims, used = split_shape(ragged), [name for size in item.sizes() for name in names_in(size)]
    for dim in dims:
        if dim not in used:
            raise HarnessError(f"ragged names an {unknown('dim of the item', dim, used)}")
        if isinstance(bounds, str) and dim in names_in(bounds):
            raise HarnessError(f"{dim} decides the list's length, so it cannot be ragged")
    return ListInput(item, bounds, tuple(dict.fromkeys(dims)))
