"""A quick answer for triage's probes: an error so large that no witness could excuse it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fuzzkern.oracle.compare import Comparison
from fuzzkern.oracle.elements import Pair
from fuzzkern.runtime.reference.expected import Expected

_LEAST_SCALE = 2.0**-4
"""A smaller result of ordinary inputs may have cancelled, and then rounding alone looks gross."""
_BUDGETS = 32
"""A gross error is reported as at least this many budgets, having none of its own."""


def gross_errors(
    results: Mapping[str, torch.Tensor | None], expected: Expected, share: float
) -> Comparison | None:
    """The finite elements that err by over `share` of their result's largest; None if none do."""
    found = Comparison()
    for place, got in results.items():
        if got is None or not got.numel() or place not in expected.results:
            continue
        pair = Pair(place, got, expected.results[place], expected.dtypes[place], 0.0)
        limit = (share * pair.largest.clamp(min=_LEAST_SCALE)).maximum(2 * pair.rounding)
        wrong = pair.kinds(tainted=False)["value"] & (pair.gap > limit)
        if mismatch := pair.mismatch("value", wrong, limit / _BUDGETS):
            found.mismatches.append(mismatch)
            found.drift = max(found.drift, mismatch.drift)
            found.ratio = max(found.ratio, mismatch.ratio or 0)
    return found if found.mismatches else None
