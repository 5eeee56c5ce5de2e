"""Reduces a wrong result to a small grid, in which each cell shows its worst element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from fuzzkern.model.verdict import Violation
from fuzzkern.oracle.elements import Mismatch
from fuzzkern.oracle.gates import Observation
from fuzzkern.runtime.repeats import unequal

MARKS = ".=?-12345n"
"""From harmless to worst. docs/reports.md gives their meanings; they are stored, so they stay."""
_STEPS = (10.0, 1e2, 1e3, 1e4)
_NEAR = 0.1
_MOST_ROWS, _MOST_COLUMNS = 24, 64
_SAMPLES = 4


def heat_map(violation: Violation, seen: Observation) -> dict[str, Any] | None:
    """The grid, as JSON; None if the violation is not about elements, such as an exception."""
    place, got = violation.place, seen.run.results.get(violation.place)
    if violation.gate == "MEM-03":
        given = {f"upstream.{at}": grad for at, grad in seen.call.gradients.items()}
        if (operand := (given | dict(seen.call.operands())).get(place)) is None:
            return None
        if place not in seen.run.inputs:  # A tiled run keeps no input.
            return None
        return _changes(place, "overwritten", operand.values, seen.run.inputs[place].tensor)
    mismatches = [m for m in seen.mismatches if m.place == place]
    unsteady = seen.repeats is not None and place in seen.repeats.differing
    if seen.repeats and unsteady and violation.gate[:3] in ("MEM", "ORD"):
        return _changes(place, "repeat", got, seen.repeats.other.results.get(place))
    if violation.gate == "MEM-01" and not mismatches:  # Its place is the tensor that was overrun.
        mismatches = [m for m in seen.mismatches if m.place == seen.mismatches[0].place]
    return _errors(mismatches, seen) if mismatches else None


def _errors(mismatches: list[Mismatch], seen: Observation) -> dict[str, Any] | None:
    place = mismatches[0].place
    if (got := seen.run.results.get(place)) is None:
        return None
    want, ratios = seen.expected.results[place], mismatches[0].ratios
    finite = got.double().isfinite()
    marks = torch.zeros_like(ratios, dtype=torch.uint8)
    for mark, where in (("-", ratios > _NEAR), ("=", ~finite), ("?", ratios > 1)):
        marks.masked_fill_(where, MARKS.index(mark))
    for mismatch in mismatches:
        ratios = torch.where(mismatch.wrong, mismatch.ratios, ratios)
        steps = torch.bucketize(mismatch.ratios, mismatch.ratios.new_tensor(_STEPS)) + MARKS.index(
            "1"
        )
        if mismatch.kind not in ("value", "flushed"):
            steps.fill_(MARKS.index("n"))
        marks = torch.where(mismatch.wrong, steps.byte(), marks)
    return _reduced(place, "budget", marks, want, got, ratios)


def _changes(
    place: str, measure: str, first: torch.Tensor | None, second: torch.Tensor | None
) -> dict[str, Any] | None:
    if first is None or second is None:
        return None
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return None
    second = second.detach().contiguous()
    marks = unequal(first.contiguous(), second).byte() * MARKS.index("3")
    return _reduced(place, measure, marks, first, second) if marks.any() else None


def _reduced(
    place: str,
    measure: str,
    marks: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    ratios: torch.Tensor | None = None,
) -> dict[str, Any]:
    """The grid. Columns follow the last axis longer than 1, and rows all the axes before it."""
    shape, flat = list(marks.shape), marks.flatten().cpu().numpy()
    grid = flat.reshape(-1, next((size for size in reversed(shape) if size > 1), 1))
    cell = [math.ceil(grid.shape[0] / _MOST_ROWS), math.ceil(grid.shape[1] / _MOST_COLUMNS)]
    for axis, size in enumerate(cell):
        grid = np.maximum.reduceat(grid, range(0, grid.shape[axis], size), axis)
    wrong = np.flatnonzero(flat >= MARKS.index("1"))
    worst = wrong
    if ratios is not None:
        worst = wrong[np.argsort(-ratios.flatten().cpu().numpy()[wrong], kind="stable")]

    def sample(at: int) -> dict[str, Any]:
        """One wrong element. Its numbers are text, as JSON has no NaN."""
        index = [int(i) for i in np.unravel_index(at, shape)] if shape else []
        values = [_number(tensor[tuple(index)].item()) for tensor in (first, second)]
        if ratios is None or MARKS[flat[at]] == "n":
            return {"index": index, "values": values}
        return {"index": index, "values": values, "ratio": f"{float(ratios[tuple(index)]):.3g}"}

    return {
        "place": place,
        "measure": measure,
        "shape": shape,
        "cell": cell,
        "rows": ["".join(MARKS[mark] for mark in row) for row in grid],
        "wrong": len(wrong),
        "samples": [sample(at) for at in worst[:_SAMPLES]],
    }


def _number(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
