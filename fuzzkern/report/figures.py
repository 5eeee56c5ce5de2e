"""The geometry of the report's two kinds of picture, as SVG paths."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzkern.model.statistics import Sample

_ERRORS = {
    ".": ("calm", "under a tenth of the budget"),
    "-": ("near", "within budget"),
    "1": ("over1", "1 to 10 budgets"),
    "2": ("over2", "to 100"),
    "3": ("over3", "to 1,000"),
    "4": ("over4", "to 10,000"),
    "5": ("over5", "over 10,000 budgets"),
    "n": ("nonfinite", "NaN or Inf, unlike the reference"),
    "=": ("agreed", "NaN or Inf, as the reference"),
    "?": ("unjudged", "not judged"),
}
_CHANGES = {".": ("calm", "the same"), "3": ("over3", "changed")}
_LARGEST_CELL, _WIDEST_MAP, _TALLEST_MAP = 28, 512, 216
"""Pixels."""
CHART_WIDTH, CHART_HEIGHT = 300, 100


@dataclass(frozen=True)
class Layer:
    style: str
    label: str
    path: str


@dataclass(frozen=True)
class Heat:
    width: int
    height: int
    layers: Sequence[Layer]


@dataclass(frozen=True)
class Chart:
    points: str
    recent: int
    """The x at which the runs reported on begin."""
    seconds: float
    most: int


def heat(drawn: Mapping[str, Any]) -> Heat:
    """Lays out a heat map with one path for each colour, so that a page has few elements."""
    rows, layers = drawn["rows"], []
    side = min(_LARGEST_CELL, _WIDEST_MAP // len(rows[0]), _TALLEST_MAP // len(rows))
    for mark, (style, label) in (_ERRORS if drawn["measure"] == "budget" else _CHANGES).items():
        stretches = re.compile(f"{re.escape(mark)}+")
        path = "".join(
            f"M{run.start() * side} {y * side}h{len(run[0]) * side}v{side}H{run.start() * side}z"
            for y, row in enumerate(rows)
            for run in stretches.finditer(row)
        )
        layers += [Layer(style, label, path)] if path else []
    return Heat(len(rows[0]) * side, len(rows) * side, layers)


def chart(samples: Sequence[Sample], recent: frozenset[int]) -> Chart | None:
    """Features over time searched, with the runs laid end to end."""
    runs: dict[int, list[Sample]] = {}
    for sample in samples:
        runs.setdefault(sample.run, []).append(sample)
    if not (seconds := sum(points[-1].seconds for points in runs.values())):
        return None
    most = max(sample.features for sample in samples)
    columns, before, first = {0: 0}, 0.0, CHART_WIDTH
    for run, points in runs.items():
        if run in recent:
            first = min(first, round(before / seconds * CHART_WIDTH))
        for sample in points:
            x = round((before + sample.seconds) / seconds * CHART_WIDTH)
            columns[x] = max(columns.get(x, 0), sample.features)
        before += points[-1].seconds
    heights = ((x, CHART_HEIGHT * (1 - count / (most or 1))) for x, count in columns.items())
    return Chart(" ".join(f"{x},{y:.1f}" for x, y in sorted(heights)), first, seconds, most)
