"""What is kept of a kernel's results, to tell later whether another run gave the same."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence

import torch

from fuzzkern.oracle.elements import Mismatch

Results = Mapping[str, torch.Tensor | None]
_WHOLE_ELEMENTS, _WRONG_ELEMENTS = 256, 32


def digest(results: Results) -> str:
    """A checksum of every value, in which all NaNs are the same."""
    checksum = 0
    for result in results.values():
        if result is not None:
            values = result.double().nan_to_num(math.nan, math.inf, -math.inf)
            checksum = zlib.crc32(values.cpu().contiguous().numpy().tobytes(), checksum)
    return f"{checksum:08x}"


def excerpt(results: Results, expected: Results, mismatches: Sequence[Mismatch]) -> str:
    """JSON with each small result whole, and the first wrong elements of each. Numbers are text,
    since JSON has no NaN."""
    kept: dict[str, dict[str, object]] = {}
    for place, result in results.items():
        if result is not None:
            kept[place] = {"shape": list(result.shape)}
            if result.numel() <= _WHOLE_ELEMENTS:
                kept[place]["values"] = _text(result)
    for wrong in mismatches:
        got, want = results[wrong.place], expected[wrong.place]
        assert got is not None and want is not None
        at = wrong.wrong.flatten().nonzero().flatten()[:_WRONG_ELEMENTS]
        kept[wrong.place][f"wrong {wrong.kind}"] = {
            "flat indices": at.tolist(),
            "got": _text(got.double().flatten()[at]),
            "expected": _text(want.double().flatten()[at]),
        }
    return json.dumps(kept)


def _text(values: torch.Tensor) -> str:
    return " ".join(f"{value:.9g}" for value in values.double().flatten().tolist())
