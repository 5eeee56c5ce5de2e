"""Which errors do not count, given where a call holds NaN and Inf and what the harness waives."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from fuzzkern.model import places
from fuzzkern.model.gates import GATES
from fuzzkern.oracle.elements import Pair
from fuzzkern.runtime.call import Call, Operand
from fuzzkern.runtime.memory import read_all
from fuzzkern.runtime.reference.expected import Expected


class Taint(NamedTuple):
    """Where one call holds NaN or Inf."""

    inputs: bool
    """Some input is not finite."""
    gradients: bool
    """Some input or upstream gradient is not."""
    no_derivative: bool
    """An input is NaN, or an output is not finite in its dtype."""


@dataclass
class CallTaint:
    """A `Taint` whose fields are worked out when first read, since each waits for the device."""

    call: Call
    expected: Expected

    @cached_property
    def inputs(self) -> bool:
        return not _all_finite(operand for _, operand in self.call.operands())

    @cached_property
    def gradients(self) -> bool:
        return self.inputs or not _all_finite(self.call.gradients.values())

    @cached_property
    def no_derivative(self) -> bool:
        if any(read_all([x.values.double().isnan().any() for _, x in self.call.operands()])):
            return True
        return any(
            not fits(want, self.expected.dtypes[place]).all()
            for place, want in self.expected.results.items()
            if not places.is_gradient(place)
        )


def is_tainted(place: str, taint: Taint | CallTaint) -> bool:
    """Whether the result depends on a tensor that holds NaN or Inf."""
    return taint.gradients if places.is_gradient(place) else taint.inputs


def waived_kinds(waive: Container[str]) -> set[str]:
    return {
        kind for kind in GATES["EXC-01"].kinds if "EXC-01" in waive or f"EXC-01:{kind}" in waive
    }


def judged_error(pair: Pair, waive: Container[str], taint: Taint | CallTaint) -> torch.Tensor:
    """The pair's error, with zeros where the contract says nothing or where it is waived."""
    error, silent = pair.error, waived_kinds(waive)
    if places.is_gradient(pair.place):
        silent |= _formula_dependent(taint)
    if not silent:
        return error
    kinds = pair.kinds(tainted := is_tainted(pair.place, taint))
    if "spread" in silent and tainted:
        # The NaN that spreads also covers elements that the reference makes infinite.
        error = error.masked_fill(kinds["class"] & pair.got.isnan(), 0)
    for kind in silent & kinds.keys():
        error = error.masked_fill(kinds[kind], 0)
    return error


def fits(want: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """True where it is finite in `dtype`. A cast cannot tell, since float8's may saturate."""
    if not (dtype.is_floating_point and want.is_floating_point()):
        return want.isfinite()
    info = torch.finfo(dtype)
    return want.double().abs() / (1 + info.eps / 4) < info.max


def _formula_dependent(taint: Taint | CallTaint) -> set[str]:
    """The kinds of mismatch by which two correct formulas for a gradient can differ.

    inf * (a + b) and inf * a + inf * b are of different classes. Autograd makes NaN of 0 / 0
    where a closed form has a limit. And no derivative is defined at a NaN or an overflow.
    """
    kinds = {"class"} if taint.gradients else {"class", "swallowed"}
    if taint.no_derivative:
        kinds |= {"value", "spread", "minted"}
    return kinds


def _all_finite(operands: Iterable[Operand]) -> bool:
    each = [operand.values.double().isfinite().all() for operand in operands]
    return not each or bool(torch.stack(each).all())
