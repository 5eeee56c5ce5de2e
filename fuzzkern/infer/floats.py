"""Infers the values that a floating tensor may hold: their range, and how they are normalised."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

from fuzzkern.infer.declaration import Input
from fuzzkern.infer.observed import Seen

_TRANSFORMS = {
    "softmax": "x.softmax({})",
    "log_softmax": "x.log_softmax({})",
    "normalize": "torch.nn.functional.normalize(x, dim={}, eps=1e-300)",
}
_LOGITS = "range=(-8, 8)"
"""Bounds what is then normalised, so that no probability is 0."""
_TRAINED = 0.5
"""How far training is taken to move a parameter that starts as a constant."""


def float_input(calls: Sequence[Seen], leading: Sequence[str], is_parameter: bool) -> Input:
    """`leading` are the first arguments of `fk.tensor`: the shape, and perhaps the dtype."""
    calls = [seen for seen in calls if seen.elements] or calls
    for trait in sorted(frozenset.intersection(*(seen.traits for seen in calls))):
        name, _, axis = trait.partition(" ")
        if name in _TRANSFORMS:
            transform = f"transform=lambda x: {_TRANSFORMS[name].format(axis)}"
            return Input("tensor", (*leading, _LOGITS, transform))
    low, high = min(seen.low for seen in calls), max(seen.high for seen in calls)
    scale = statistics.median(seen.deviation for seen in calls) or (high - low) / 2
    shift = statistics.median(seen.mean for seen in calls)
    if low == high and (is_parameter or calls[0].grad):
        low, high, scale = low - _TRAINED, high + _TRAINED, _TRAINED / 2
    bounds = (low, high) if low == high else _widened(low, high)
    special = sorted({name for seen in calls for name in seen.special})
    arguments = [f"range=({_text(bounds[0])}, {_text(bounds[1])})"]
    arguments += [f"special={special}".replace("'", '"')] * bool(special)
    if abs(shift) < scale / 4:
        shift = 0.0
    return Input("tensor", (*leading, *arguments), scale=_short(scale or 1), shift=_short(shift))


def _widened(low: float, high: float) -> tuple[float, float]:
    """Round bounds beyond these, on the same sides of -1, 0 and 1."""
    if low < 0 < high and max(-low, high) <= 2 * min(-low, high):
        low, high = -max(-low, high), max(-low, high)
    return _rounded(low, ROUND_FLOOR), _rounded(high, ROUND_CEILING)


def _rounded(value: float, direction: str) -> float:
    for digits in range(1, 10):
        rounded = float(Context(digits, direction).create_decimal(Decimal(value)))
        if math.isfinite(rounded) and (abs(rounded) != 1 or abs(value) == 1):
            return rounded
    return value


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _text(value: float) -> str:
    return str(int(value)) if value == int(value) and abs(value) < 1e6 else repr(value)
