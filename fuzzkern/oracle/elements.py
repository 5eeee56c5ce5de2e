"""One result against the reference's, element by element."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuzzkern.model.dtypes import FLOATS, Format, dtype_name
from fuzzkern.oracle.noise import MARGIN
from fuzzkern.runtime.memory import read_all

UNDERFLOW_FLOOR = 2.0**-102
"""Below this a float32 result has lost bits to some subnormal intermediate."""
_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Mismatch:
    """The elements of one result that are wrong in one way, and the worst of them."""

    place: str
    kind: str
    """"value", "flushed", or one of EXC-01's kinds."""
    count: int
    total: int
    index: tuple[int, ...]
    expected: float
    actual: float
    budget: float
    ratio: float | None
    drift: float
    wrong: torch.Tensor = field(repr=False, compare=False)
    ratios: torch.Tensor = field(repr=False, compare=False)
    """Error over budget at every element, wrong or not."""
    budgets: torch.Tensor = field(repr=False, compare=False)


class Pair:
    """A result and what it should be."""

    def __init__(
        self, place: str, got: torch.Tensor, want: torch.Tensor, dtype: torch.dtype, roundoff: float
    ) -> None:
        self.place, self.got, self.want = place, got.double(), want.double()
        self.limits = None
        if got.is_floating_point() and dtype.is_floating_point:
            # If the dtype is wrong, that is reported once, and not again as a wrong value.
            wanted = FLOATS[dtype_name(dtype)]
            returned = FLOATS.get(str(got.dtype).removeprefix("torch."), wanted)
            self.limits = min(returned, wanted, key=lambda limits: limits.bits)
        self._roundoff = roundoff
        self.gap = (self.got - self.want).abs()
        if not (got.is_floating_point() or want.is_floating_point()):
            self.gap = self.gap.maximum((got != want).double())  # Integers past 2^53.

    @cached_property
    def rounding(self) -> torch.Tensor:
        """One ulp of the output, or less for float8, plus the margin on one rounding."""
        if self.limits is None:
            return torch.full_like(self.want, 0.5)
        binade = (self.want.contiguous().view(torch.int64) & _EXPONENT).view(torch.float64)
        ulp = (binade * (2 * self.limits.roundoff)).clamp_(min=self.limits.smallest_step)
        if self.limits.is_float8:
            # Past the largest value a result saturates, and is not rounded more coarsely.
            ulp.clamp_(max=_top_step(self.limits)).mul_(self.limits.output_ulps)
        return ulp.add_(self.want.abs(), alpha=MARGIN * self._roundoff).nan_to_num_(0, 0)

    @cached_property
    def tolerance(self) -> torch.Tensor:
        """The part of the budget that needs no witness."""
        return self.rounding + UNDERFLOW_FLOOR

    @cached_property
    def error(self) -> torch.Tensor:
        """Zero where NaN or Inf agree, and infinite where they do not.

        A result that overflowed errs by how far the reference is from overflowing.
        """
        got, want = self.got, self.want
        error = self.gap
        if self.limits is not None and self.limits.is_float8:
            error = self._float8_error(self.limits)
        elif self.limits is not None:
            short = (self.limits.largest - want * got.sign()).clamp(min=0)
            error = torch.where(got.isinf() & want.isfinite(), short, error)
        agree = (got == want) & got.isinf() | got.isnan() & want.isnan()
        return error.nan_to_num(math.inf, math.inf).masked_fill_(agree, 0)

    def _float8_error(self, limits: Format) -> torch.Tensor:
        """Casts differ on overflow, so each of their answers is right there: a GPU's saturates,
        and torch's gives Inf for e5m2 and, in some releases, NaN for e4m3fn."""
        got, want = self.got, self.want
        saturated = (got.abs() == limits.largest) & (want * got.sign() >= limits.largest)
        if limits.has_infinity:
            overflowed, reached = got.isinf(), want * got.sign()
        else:
            overflowed, reached = got.isnan(), want.abs()
        # An overflow stands for the next value up, so it is wrong for one clamped to the largest.
        short = (limits.largest + _top_step(limits) - reached).clamp(min=0)
        return torch.where(overflowed, short, self.gap).masked_fill_(saturated, 0)

    @cached_property
    def want_finite(self) -> torch.Tensor:
        """Where the reference is finite, after rounding to the output's dtype."""
        if self.limits is None:
            return self.want.isfinite()
        return self.want.abs() < self.limits.largest * (1 + self.limits.roundoff / 2)

    def kinds(self, tainted: bool) -> dict[str, torch.Tensor]:
        """Each element's kind of mismatch, if it is one. `tainted`: an input is not finite."""
        got_finite, want_finite = self.got.isfinite(), self.want_finite
        return {
            "spread" if tainted else "minted": want_finite & ~got_finite,
            "swallowed": ~want_finite & got_finite,
            "class": ~want_finite & ~got_finite,
            "value": want_finite & got_finite,
        }

    @cached_property
    def largest(self) -> torch.Tensor:
        """The size of the reference's largest finite element."""
        return self.want.abs().nan_to_num_(0, 0).max()

    def drift(self, error: torch.Tensor) -> float:
        """The largest error, relative to the largest element."""
        return drifts({self: error})[0]

    def mismatch(self, kind: str, wrong: torch.Tensor, budget: torch.Tensor) -> Mismatch | None:
        count = int(wrong.sum())
        if not count:
            return None
        ratios = (self.error / budget).nan_to_num(0, 1e30).clamp(1e-30, 1e30)
        at = int((ratios * wrong).argmax())
        index = torch.unravel_index(torch.tensor(at), wrong.shape) if wrong.dim() else ()
        expected, actual, allowed, ratio = (
            float(values.flatten()[at]) for values in (self.want, self.got, budget, ratios)
        )
        return Mismatch(
            self.place,
            kind,
            count,
            wrong.numel(),
            tuple(map(int, index)),
            expected,
            actual,
            allowed,
            ratio if kind == "value" else None,
            self.drift(self.error.masked_fill(~wrong, 0)),
            wrong,
            ratios,
            budget,
        )


def drifts(errors: Mapping[Pair, torch.Tensor]) -> list[float]:
    """Each pair's `drift`, with one wait for the device."""
    shares = [error.max() / (pair.largest + UNDERFLOW_FLOOR) for pair, error in errors.items()]
    return [min(share, 1e30) for share in read_all(shares)]


def _top_step(limits: Format) -> float:
    """The ulp of a format's largest value."""
    return 2.0 ** (math.frexp(limits.largest)[1] - limits.bits)
