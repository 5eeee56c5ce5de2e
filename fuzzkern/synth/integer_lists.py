"""Lets a Python list of lengths, offsets or indices be inferred and varied as a tensor is.

It is held as a tensor until a model is called, and the model gets a list again.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import register_pytree_node

_STRUCTURE = re.compile(
    r"(?i)len|count|offset|ptr|bound|^cu(_|$)|split|section|group|expert|idx|ind(ex|ices)|ids$"
)
"""Other lists of integers are mostly shapes, windows or axes, for which a kernel is built."""


@dataclass(frozen=True)
class HeldList:
    values: torch.Tensor
    kind: type
    """`list` or `tuple`."""


register_pytree_node(
    HeldList,
    lambda held: ([held.values], held.kind),
    lambda leaves, kind: HeldList(next(iter(leaves)), kind),
)


def positions(names: Sequence[str], arguments: Sequence[Any]) -> list[int]:
    """Of the arguments that are lists or tuples of integers, and whose names suggest structure."""
    return [
        at
        for at, (name, given) in enumerate(zip(names, arguments, strict=False))
        if type(given) in (list, tuple) and {*map(type, given)} == {int} and _STRUCTURE.search(name)
    ]


def held(arguments: Sequence[Any], at: Collection[int]) -> list[Any]:
    """The arguments, with the lists at these positions held as tensors."""
    return [
        HeldList(torch.tensor(given, dtype=torch.int64), type(given)) if position in at else given
        for position, given in enumerate(arguments)
    ]


def released(arguments: Sequence[Any]) -> list[Any]:
    """The reverse of `held`."""
    return [x.kind(x.values.tolist()) if isinstance(x, HeldList) else x for x in arguments]
