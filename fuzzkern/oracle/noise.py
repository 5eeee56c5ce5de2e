"""The rounding error of one witness: how large it is, and which way it falls."""

from __future__ import annotations

import functools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuzzkern.model.dtypes import FLOAT8_ACCUMULATION, FLOATS, Format, is_narrow

FLOAT32 = FLOATS["float32"]
MARGIN = 8.0
"""A budget is this many times the witnesses' largest deviation."""
_TF32 = Format(11, FLOAT32.largest, FLOAT32.smallest_normal)
_FLOAT64_ROUNDOFF = 2.0**-46
"""Float64 kernels are judged by a reference that is itself only float64."""
_POOL = 2**18
_FLOAT8_TILE = 128
"""Products that cuBLAS, DeepGEMM and vLLM sum on a tensor core before they add in float32."""
_FLOAT8_STEP = 2.0**-13
"""What a tensor core may drop from a float8 product, as a share of the sum so far."""


@dataclass(frozen=True)
class Arithmetic:
    """The precision that a kernel is allowed to work in."""

    roundoff: float = FLOAT32.roundoff
    operands: Format | None = None
    """The format of the operands of products and sums."""
    intermediates: Format | None = None
    saved: Format | None = None
    """The format of what the forward pass keeps for the backward pass."""
    accumulator: Format | None = None
    """Never declared. Triage asks whether a narrow one would explain a failure."""
    convolved: Format | None = None
    """The format of the operands of convolutions, where other operands are not narrow."""
    float8_run: float = 0
    """How many terms in a row a matrix product may sum in a float8 tensor core's 14 bits."""

    @classmethod
    def of(cls, dtype: str, precision: str | None, has_float8: bool = False) -> Arithmetic:
        """Besides what a harness may declare, triage asks for "sums" (narrow accumulators) and
        "accumulator" (those, and narrow intermediates). `has_float8`: some input is float8."""
        if precision == FLOAT8_ACCUMULATION:
            return replace(cls._of(dtype, None), float8_run=math.inf)
        return replace(cls._of(dtype, precision), float8_run=_FLOAT8_TILE * has_float8)

    def float8_error(
        self, count: torch.Tensor, size: torch.Tensor, squares: torch.Tensor
    ) -> torch.Tensor:
        """A witness's error in a matrix product, from its terms' number, total size and squares.

        Each term loses up to a step of its run's sum so far, which on average over a tile is under
        half of the tile's, or of a larger term beside it. A term with a subnormal factor is aligned
        as if it were up to 8 times larger, so `dominant` is 8 times a term that outweighs the rest.
        As this is a bound already, it is divided by the margin that the budget puts back.
        """
        sum_so_far = size if self.float8_run == math.inf else size / 2
        steps = (count - 1).clamp(0, self.float8_run) * _FLOAT8_STEP
        dominant = 3 * squares.sqrt() + 5 * (squares / size).nan_to_num(0)
        return (steps * (sum_so_far + dominant)).minimum(size) / MARGIN

    @classmethod
    def _of(cls, dtype: str, precision: str | None) -> Arithmetic:
        narrow = FLOATS[dtype] if is_narrow(dtype) else None
        if precision == "sums":
            return cls(saved=narrow, accumulator=narrow)
        if precision in ("dtype", "accumulator"):
            accumulator = narrow if precision == "accumulator" else None
            return cls(FLOAT32.roundoff, narrow, narrow, narrow, accumulator)
        if dtype == "float64" and precision in (None, "float64"):
            return cls(_FLOAT64_ROUNDOFF)
        if precision == "tf32 convolutions":
            return cls(saved=narrow, convolved=_TF32)
        operands = FLOATS[precision] if precision and is_narrow(precision) else None
        return cls(operands=_TF32 if precision == "tf32" else operands, saved=narrow)


@dataclass(frozen=True)
class Style:
    """The kind of error that a witness makes. Real errors are not always small and random."""

    gain: float = 1.0
    """Scales the noise; the deviation is scaled back. A high gain crosses thresholds that lie
    within the margin. A low one measures the slope where full-size noise would saturate."""
    sign: int = 0
    """Errors all fall this way, as in a long run of equal terms; 0 for random."""
    flush: bool = False
    """Underflow gives zero, and so does a sum that cancels to less than its own error."""
    strong_zero: bool = False
    """A zero factor that a kernel could skip also wipes out NaN and Inf."""
    lean: int = 0
    """Narrow operands move every sum this way by its typical error, instead of at random."""
    recomputes: bool = False
    """A value that is used twice may be computed twice, with two errors."""


STYLES = (
    Style(),
    Style(flush=True, strong_zero=True),
    Style(sign=1),
    Style(gain=2.0**-10),
    Style(gain=MARGIN, flush=True),
    Style(sign=-1, flush=True),
    Style(gain=MARGIN),
    Style(flush=True),
)
LEANING = (Style(gain=MARGIN, lean=1), Style(gain=MARGIN, lean=-1))
"""Random cuts cross a threshold by chance, and among many elements that leaves some uncrossed."""
RECOMPUTING = tuple(
    Style(gain, sign, recomputes=True)
    for gain, sign in ((1, 1), (MARGIN, 0), (MARGIN, 1), (1, -1), *[(1, 0)] * 4)
)


class Noise:
    """The seeded random errors of one witness."""

    def __init__(self, style: Style, seed: int) -> None:
        self.style = style
        self._rng = random.Random(seed)

    def unit(self, like: torch.Tensor) -> torch.Tensor | float:
        """Numbers of size between a half and one, times the gain."""
        if self.style.sign:
            return self.style.sign * self.style.gain
        drawn = self.scatter(like)
        return drawn if self.style.gain == 1 else drawn * self.style.gain

    def scatter(self, like: torch.Tensor) -> torch.Tensor:
        pool, count = _pool(like.device), like.numel()
        start = self._rng.randrange(_POOL // 2)
        if count > _POOL // 2:
            pool = pool[: _POOL - 1 - start // 2].repeat(2 * count // _POOL + 2)
        return pool[start : start + count].view(like.shape)

    def coarsened(self, values: torch.Tensor, narrow: Format) -> torch.Tensor:
        """The values as if cut to a narrower format. Equal values get equal errors."""
        wide = values.double()
        # A random factor moves the grid, so that no value is spared by lying on it.
        factor = self._rng.uniform(1, 2)
        scaled = (wide * factor).contiguous()
        cut = (scaled.view(torch.int64) & -(1 << 53 - narrow.bits)).view(torch.float64)
        step = 2 * narrow.smallest_step
        error = (scaled - cut + (scaled / step).frac() * step) / factor
        # Half, because a cut errs twice as much as rounding to nearest does.
        return (wide - error.nan_to_num(0, 0, 0) * (self.style.gain / 2)).to(values.dtype)


@functools.cache
def _pool(device: torch.device) -> torch.Tensor:
    drawn = torch.rand(_POOL, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 0.5
    return (drawn + drawn.sign() / 2).to(device)


def sum_growth(terms: Any) -> Any:
    """The roundoffs, of the terms' total size, by which a sum of so many errs."""
    return 1 + terms / 8


@functools.lru_cache(maxsize=256)
def held_in(number: float, dtype: str) -> float:
    """The number as `dtype` holds it, unless it is out of range there."""
    if not abs(number) <= FLOATS[dtype].largest:
        return number
    return torch.tensor(number, dtype=torch.float64).to(getattr(torch, dtype)).item()
