"""Names for the results of a call, as they appear in messages and in stored findings."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class StepResults(list[Any]):
    """What each step of a repeated call returned."""


def output(position: int) -> str:
    return f"output {position}"


def gradient(name: str) -> str:
    return f"gradient of {name}"


def updated(name: str) -> str:
    return f"updated {name}"


def is_gradient(place: str) -> bool:
    return place.startswith("gradient of ")


def leaves(returned: Any) -> dict[str, Any]:
    """What a function returned, flattened, by place: "output 1", "output['lse']", "output 0[2]".

    Two results have the same structure if they have the same places. So tuples, named tuples and
    lists are alike, and the order of a dict's keys does not matter.
    """
    if type(returned).__name__ == "Tensor":  # The commonest by far.
        return {output(0): returned}
    if isinstance(returned, StepResults):
        last = len(returned) - 1
        return {
            place + f" of step {step}" * (step < last): leaf
            for step, result in enumerate(returned)
            for place, leaf in leaves(result).items()
        }
    if isinstance(returned, tuple | list):
        return dict(pair for at, item in enumerate(returned) for pair in _walk(output(at), item))
    return dict(_walk(output(0) if _children(returned) is None else "output", returned))


def outputs_of(returned: Any) -> list[Any]:
    """The leaves alone. An upstream gradient belongs to a position in this list."""
    return list(leaves(returned).values())


def mapped(change: Callable[[Any], Any], returned: Any) -> Any:
    """The same structure, with each leaf changed."""
    from torch.utils._pytree import tree_map

    def changed(node: Any) -> Any:
        if _children(node) is None:
            return change(node)
        if isinstance(node, Mapping):  # What follows are containers that torch does not know.
            return {key: mapped(change, item) for key, item in node.items()}
        if isinstance(node, tuple | list):
            items = [mapped(change, item) for item in node]
            return StepResults(items) if isinstance(node, StepResults) else items
        node = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(node, field.name, mapped(change, getattr(node, field.name)))
        return node

    return tree_map(changed, returned)


def filled(returned: Any, value_at: Callable[[str], Any]) -> Any:
    """The same structure, with the value for each place as its leaves."""
    marked = mapped(lambda leaf: object(), returned)
    place_of = {mark: place for place, mark in leaves(marked).items()}
    return mapped(lambda mark: value_at(place_of[mark]), marked)


def _walk(place: str, node: Any) -> Iterator[tuple[str, Any]]:
    if (children := _children(node)) is None:
        yield place, node
    for key, child in children or ():
        yield from _walk(place + key, child)


def _children(node: Any) -> list[tuple[str, Any]] | None:
    """A container's items, each with the text that selects it, or None for a leaf."""
    import torch
    from torch.utils import _pytree as pytree

    if node is None or isinstance(node, torch.Tensor):
        return None
    if isinstance(node, tuple | list):
        return [(f"[{at}]", item) for at, item in enumerate(node)]
    if isinstance(node, Mapping):
        return [(f"[{key!r}]", node[key]) for key in sorted(node, key=repr)]
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(f".{field.name}", getattr(node, field.name)) for field in dataclasses.fields(node)]
    items, structure = pytree.tree_flatten(node, is_leaf=lambda item: item is not node)
    return None if structure.is_leaf() else _children(items)
