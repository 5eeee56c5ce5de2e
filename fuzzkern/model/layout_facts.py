"""True-or-false facts about where a call's tensors lie in memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from fuzzkern.model.case import Layout
from fuzzkern.model.layouts import FAR, strides

_VECTOR_BYTES = 16
_MOST_AXES = 16


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @property
    def steps(self) -> dict[int, int]:
        """The stride of each axis that has more than one index, and so uses its stride."""
        return {axis: self.strides[axis] for axis, size in enumerate(self.shape) if size > 1}


def layout_facts(views: Mapping[str, View]) -> dict[str, bool]:
    """The facts of each tensor, and of each pair that has one shape."""
    facts = {
        sentence.format(name): holds
        for name, view in views.items()
        for sentence, holds in _facts_of(view).items()
    }
    for (first, a), (second, b) in itertools.combinations(sorted(views.items()), 2):
        if len(a.shape) == len(b.shape) > 0:
            is_alike, ours, theirs = a.shape == b.shape, a.steps, b.steps
            facts[f"{first} and {second} have different strides"] = is_alike and ours != theirs
            outer = is_alike and len(a.shape) > 1 and ours.get(0) != theirs.get(0)
            facts[f"{first} and {second} have different row strides"] = outer
    return facts


def is_about_layout(fact: str) -> bool:
    """Whether `layout_facts` gives a fact of this name."""
    return "{} " + fact.partition(" ")[2] in _SENTENCES or " have different " in fact


def _facts_of(view: View) -> dict[str, bool]:
    usual, steps, last = strides(Layout(), view.shape), view.steps, len(view.shape) - 1
    odd = {axis for axis, stride in steps.items() if stride != usual[axis]}
    reach = sum(stride * (view.shape[axis] - 1) for axis, stride in steps.items())
    packed, is_dense = 1, True
    for axis in sorted(steps, key=steps.__getitem__):
        is_dense &= steps[axis] == packed
        packed *= view.shape[axis]
    rows = (view.offset, *(stride for axis, stride in steps.items() if axis != last))
    return {
        "{} is not contiguous": bool(odd),
        "{} has a last stride other than 1": last in odd,
        "{} is dense but transposed": bool(odd) and is_dense,
        "{} has gaps or overlaps": not is_dense,
        "{} is broadcast (stride 0)": 0 in steps.values(),
        "{} is strided past element 2^31": reach >= FAR,
        "{} has a storage offset": view.offset > 0,
        "{} is not 16-byte aligned": view.offset * view.itemsize % _VECTOR_BYTES != 0,
        "{} has rows off a 16-byte boundary": any(n * view.itemsize % _VECTOR_BYTES for n in rows),
        "{} has unusual strides, counting axes of size 1": view.strides != usual,
        "{} has a last stride other than 1, whatever its size": view.strides[-1:] not in ((), (1,)),
        **{f"{{}} has an unusual stride on axis {axis}": axis in odd for axis in range(last)},
    }


_SENTENCES = frozenset(_facts_of(View((1,) * _MOST_AXES, (1,) * _MOST_AXES, 0, 1)))
