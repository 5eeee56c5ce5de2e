"""Finds the dims that have to stay as declared, since a task has written its lengths out for them.

With `B, S = 3, 40` and `lens = [40, 13, 7]`, a reference that slices each row takes any B and S.
A kernel need not take more rows than lengths, or a length that outruns its row.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from fuzzkern.synth.dry_run import DryRun
from fuzzkern.synth.plan import Size

_LENGTHS = re.compile(r"(?i)len|count|offset|ptr|^cu(_|$)|group_size|split")
_GROWTH = 1.5
"""Lengths follow a dim if doubling it makes the longest so much longer."""

Resized = Callable[[Size, int], DryRun]


def fixed_dims(
    sizes: Mapping[str, Size], labels: Sequence[str], declared: DryRun, resized: Resized
) -> set[str]:
    """`labels` names each of the inputs' leaves. `resized` makes a dry run with one dim changed."""
    return {
        name
        for at, label in enumerate(labels)
        if _LENGTHS.search(label) and len(_values(declared, at)) > 1
        for name in _fixed_by(at, sizes, declared, resized)
    }


def _fixed_by(
    at: int, sizes: Mapping[str, Size], declared: DryRun, resized: Resized
) -> Iterator[str]:
    values = _values(declared, at)
    doubled = {name: resized(size, 2 * size.declared) for name, size in sizes.items()}
    if all(len(_values(run, at)) == len(values) for run in doubled.values()):
        counts = {len(values), len(values) - (values[0] == 0)}
        for name, run in doubled.items():
            if sizes[name].declared in counts and _has_more_rows(declared, run):
                yield name

    def longest(run: DryRun) -> int:
        return max(_values(run, at), default=0)

    top = max(values)
    followed = [name for name, run in doubled.items() if longest(run) > _GROWTH * top]
    bounds = {name: size for name, size in sizes.items() if size.declared >= top > 1}
    if any(longest(resized(size, size.low)) <= size.low < top for size in bounds.values()):
        return
    if followed:
        yield from (name for name in followed if sizes[name].declared == top)
    elif totals := [name for name, size in sizes.items() if size.declared == sum(values)]:
        yield from totals
    elif bounds:
        least = min(size.declared for size in bounds.values())
        yield from (name for name, size in bounds.items() if size.declared == least)


def _has_more_rows(before: DryRun, after: DryRun) -> bool:
    return any(shape[:1] > before.shapes[key][:1] for key, shape in after.shapes.items())


def _values(run: DryRun, at: int) -> list[int]:
    """Those of a vector of wide integers. Empty for any other input, or one with no values."""
    given = run.inputs[at] if at < len(run.inputs) else None
    if not isinstance(given, torch.Tensor) or given.dim() != 1 or given.is_meta:
        return []
    return given.tolist() if given.dtype in (torch.int32, torch.int64) else []
