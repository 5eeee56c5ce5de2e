"""Compares the results of a whole batch, by the tests that need no witness."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from fuzzkern.fuzzer.screening import UNMEASURED, Reading
from fuzzkern.model import places
from fuzzkern.oracle import rough
from fuzzkern.oracle.elements import Pair
from fuzzkern.oracle.gates import Observation
from fuzzkern.oracle.noise import Arithmetic
from fuzzkern.oracle.taint import Taint, fits, judged_error, waived_kinds
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.outputs import zeroed
from fuzzkern.screen.banks import Bank
from fuzzkern.screen.steps import KernelStep, ReferenceStep

Rows = slice | torch.Tensor


class Reader:
    def __init__(
        self,
        seen: Observation,
        inputs: Mapping[str, Bank],
        kernel: KernelStep,
        reference: ReferenceStep,
    ) -> None:
        self._seen, self._inputs, self._kernel, self._reference = seen, inputs, kernel, reference
        self._places = [place for place, bank in kernel.results.items() if bank.numel()]

    def read(self, count: int, invalid: Iterable[torch.Tensor]) -> list[Reading]:
        """Reads the first rows, with one wait. `invalid` has masks of rows that may not pass.

        Rows that fail are read again, if NaN or Inf could excuse them.
        """
        rows = slice(count)
        errors = self._errors(rows, None)
        spoiled = [*invalid, *self._changed(rows)]
        if spoiled:  # Negative, to tell it from an error that may be excused.
            errors = errors.masked_fill(torch.stack(spoiled).any(0)[:, None], -1)
        found = errors.tolist()
        failed = [row for row, (_, over_rough) in enumerate(found) if over_rough > 1]
        if failed and (self._seen.call.gradients or waived_kinds(self._seen.target.waive)):
            for taint, members in self._by_taint(failed).items():
                again = self._errors(self._index(members), taint).tolist()
                for row, reading in zip(members, again, strict=True):
                    found[row] = reading
        return [Reading(*row) if row[0] >= 0 else UNMEASURED for row in found]

    def _errors(self, rows: Rows, taint: Taint | None) -> torch.Tensor:
        got, want = self._kernel.results, self._reference.results
        pairs = {
            place: (_rows(got[place], rows), _rows(want[place], rows)) for place in self._places
        }
        return _largest_errors(self._seen, pairs, taint)

    def _changed(self, rows: slice) -> Iterator[torch.Tensor]:
        """Masks of the rows with an overwritten input, or another mask than the structure's."""
        for name, after in self._kernel.inputs_after.items():
            yield (_rows(bits(after), rows) != _rows(bits(self._inputs[name].rows), rows)).any(1)
        for place, masks in self._reference.masks.items():
            yield (_rows(masks, rows) != self._seen.expected.masks[place].reshape(1, -1)).any(1)

    def _by_taint(self, failed: Sequence[int]) -> dict[Taint, list[int]]:
        call, expected, rows = self._seen.call.logical, self._seen.expected, self._index(failed)

        def held(name: str, values: torch.Tensor) -> torch.Tensor:
            if not (bank := self._inputs.get(name)):
                return values.double().reshape(1, -1)
            wide, dead = _rows(bank.rows, rows).double(), bank.varied.operand.dead
            return wide if dead is None else wide.masked_fill(dead.reshape(1, -1), 0)

        def anywhere(masks: Iterable[torch.Tensor]) -> torch.Tensor:
            none = torch.zeros_like(rows, dtype=torch.bool)
            return torch.stack([none, *(mask.any(1).expand_as(none) for mask in masks)]).any(0)

        inputs = [held(name, x.values) for name, x in call.operands()]
        upstream = [held(f"upstream.{at}", x.values) for at, x in call.gradients.items()]
        overflows = (
            ~fits(_rows(bank, rows), expected.dtypes[place])
            for place, bank in self._reference.results.items()
            if not places.is_gradient(place)
        )
        tainted = anywhere(~x.isfinite() for x in inputs)
        fields = (
            tainted,
            tainted | anywhere(~x.isfinite() for x in upstream),
            anywhere([*(x.isnan() for x in inputs), *overflows]),
        )
        groups = defaultdict(list)
        for row, flags in zip(failed, torch.stack(fields, 1).tolist(), strict=True):
            groups[Taint(*flags)].append(row)
        return groups

    def _index(self, rows: Sequence[int]) -> torch.Tensor:
        return torch.tensor(rows).to(self._seen.call.device, non_blocking=True)


def is_roughly_right(seen: Observation) -> bool:
    """Whether the results of a single call are."""
    pairs = {
        place: (got.reshape(1, -1), seen.expected.results[place].reshape(1, -1))
        for place, got in seen.run.results.items()
        if got is not None and got.numel() and place in seen.expected.results
    }
    return bool(pairs) and bool(_largest_errors(seen, pairs, None)[0, 1] <= 1)


def _largest_errors(
    seen: Observation, pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]], taint: Taint | None
) -> torch.Tensor:
    """The two errors of a `Reading` for each row. The kernel's rows come first in a pair."""
    target, call, expected, worst = seen.target, seen.call, seen.expected, []
    arithmetic = Arithmetic.of(call.dtype, target.precision.get(call.dtype), call.has_float8)
    for place, (got, want) in pairs.items():
        if (mask := expected.masks.get(place)) is not None:
            got = zeroed(got, mask.reshape(1, -1).expand_as(got))
        pair = Pair(place, got, want, expected.dtypes[place], arithmetic.roundoff)
        error = judged_error(pair, target.waive, taint) if taint else pair.error
        largest = pair.want.abs().nan_to_num_(0, 0).amax(1, keepdim=True)
        for allowed in (pair.rounding, rough.limit(pair, largest, arithmetic)):
            worst.append((error / allowed).nan_to_num_(0, math.inf).amax(1))
    return torch.stack(worst, 1).unflatten(1, (-1, 2)).amax(1)


def _rows(bank: torch.Tensor, rows: Rows) -> torch.Tensor:
    """Those rows, each flattened. They are picked as integers, which CUDA can index in any size."""
    return bits(bank).view(len(bank), bank[0].numel())[rows].view(bank.dtype)
