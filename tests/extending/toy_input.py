"""A whole input type in one file: a permutation, whose recipe is a tuple of swaps."""

from dataclasses import dataclass

from fuzzkern.inputs.base import InputType, Operand
from fuzzkern.model.shapes import evaluate


@dataclass(frozen=True)
class Permutation(InputType):
    tag = "permutation"

    size: str

    def sizes(self):
        return (self.size,)

    def nominal(self):
        return ()

    def mutate(self, recipe, context):
        size = evaluate(self.size, context.case.dims)
        return (*recipe, (context.rng.randrange(size), context.rng.randrange(size)))

    def generate(self, context):
        recipe = ()
        for _ in range(context.rng.randint(0, 12)):
            recipe = self.mutate(recipe, context)
        return recipe

    def shrink(self, recipe):
        return (recipe[:at] + recipe[at + 1 :] for at in range(len(recipe)))

    def reduce(self, recipe):
        """Numbers the positions that are swapped from 0, so that the dim can shrink."""
        used = sorted({position for swap in recipe for position in swap})
        yield tuple((used.index(first), used.index(second)) for first, second in recipe)

    def allows(self, recipe):
        return isinstance(recipe, tuple) and all(
            isinstance(swap, tuple) and [*map(type, swap)] == [int, int] for swap in recipe
        )

    def order(self, recipe, dims):
        """Positions wrap round, so that a recipe fits any size."""
        order = list(range(size := evaluate(self.size, dims)))
        for first, second in recipe:
            order[first % size], order[second % size] = order[second % size], order[first % size]
        return order

    def describe(self, name, recipe, aspect, case):
        return f"{name} in the order {self.order(recipe, case.dims)}"

    def build(self, recipe, context):
        import torch

        order = self.order(recipe, context.case.dims)
        return Operand.like(torch.tensor(order, device=context.device))
