"""Checks of a result's values, within the budget that fuzzkern derived for the case."""

from __future__ import annotations

import contextlib
import decimal
from collections.abc import Iterator
from dataclasses import replace

import torch

from fuzzkern.model import places
from fuzzkern.model.blame import ReferenceRaised
from fuzzkern.model.trace import Unrunnable
from fuzzkern.oracle.elements import Mismatch
from fuzzkern.runtime.reference.evaluation import Evaluation
from fuzzkern.standalone.check import Check, Failure
from fuzzkern.standalone.parts import StayInFloat64

_MOST_LITERALS = 256
_WORST_ELEMENTS = 4
_EXACT = 1e-3
"""The script runs the reference only if that is right to this share of the budget."""
_MOST_VALUES = 4096


def value_checks(failure: Failure) -> Iterator[Check]:
    """A check for the wrong result that the violation names, or else for the first one."""
    assert failure.seen is not None
    violation = failure.violation
    ranked = sorted(
        failure.seen.mismatches,
        key=lambda wrong: (wrong.place != violation.place, wrong.kind != violation.kind),
    )
    if ranked and failure.seen.run.results.get(ranked[0].place) is not None:
        yield _Comparison(failure, ranked[0]).check()


class _Comparison:
    def __init__(self, failure: Failure, wrong: Mismatch) -> None:
        seen = failure.seen
        got = seen.run.results[wrong.place] if seen else None
        assert seen is not None and got is not None
        self._failure, self._seen, self._wrong = failure, seen, wrong
        self._got, self._want = (
            got.double().cpu(),
            seen.expected.results[wrong.place].double().cpu(),
        )
        self._budgets, self._is_wrong = wrong.budgets.cpu().expand_as(self._got), wrong.wrong.cpu()
        dtype = seen.expected.dtypes[wrong.place]
        self._largest = torch.finfo(dtype if dtype.is_floating_point else torch.float64).max
        self._is_finite = wrong.kind in ("value", "flushed")

    def check(self) -> Check:
        """Compares the whole result if one tolerance shows the error, or else its worst part."""
        failure, place = self._failure, self._wrong.place
        lines = [failure.placed(), "got = result_of(call_kernel, inputs, upstream)"]
        if places.is_gradient(place):
            lines += ["assert got is not None, 'the gradient is None'"]
        reference, is_small = self._reference(), self._want.numel() <= _MOST_LITERALS
        whole = self._whole(is_small) if reference or is_small else None
        if reference:
            lines += reference
        elif whole:
            lines += ["# What the reference gives when all of it is computed in float64."]
            lines += [f"want = torch.tensor({self._want.tolist()}, dtype=torch.float64)"]
        lines += whole or self._worst_elements(bool(reference))
        check = Check(lines, [failure.result_function([place])], may_crash=failure.case.is_far)
        return replace(check, values=self._values()) if failure.is_interpreted else check

    def _reference(self) -> list[str]:
        """Statements that compute `want`, if the reference can do so without fuzzkern."""
        expected, call, target = self._seen.expected, self._seen.call, self._failure.target
        given = "make_inputs()" if call.logical is call else "make_inputs(for_reference=True)"
        line = f"want = result_of(call_reference, *copies({given}, in_float64, DEVICE))"
        for mode in () if expected.optional else (None, StayInFloat64()):
            with contextlib.suppress(ReferenceRaised, Unrunnable):
                evaluation = Evaluation(target, call)
                results = evaluation.forward(target.reference, mode)
                results |= evaluation.backward(expected.dtypes)
                if self._is_exact(results.get(self._wrong.place)):
                    return ["with StayInFloat64():", f"    {line}"] if mode else [line]
        return []

    def _is_exact(self, result: torch.Tensor | None) -> bool:
        if result is None or result.shape != self._want.shape:
            return False
        result, want = result.double().cpu(), self._want
        is_same = (result == want) | (result.isnan() & want.isnan())
        return bool((is_same | ((result - want).abs() <= _EXACT * self._budgets)).all())

    def _whole(self, is_small: bool) -> list[str] | None:
        judged = self._judged()
        lines, mask = [], ""
        if not (judged | (self._is_finite & ~self._want.isfinite())).all():
            if not is_small:
                return None
            lines, mask = (
                [f"judged = torch.tensor({judged.int().tolist()}).bool()"],
                ", judged=judged",
            )
        if not self._is_finite:
            return [*lines, f"assert_same_nonfinite(got, want, {self._largest!r}{mask})"]
        if not (tolerances := self._tolerances(judged)):
            return None
        comment = "# Rounding in a correct kernel stays within these tolerances, for these inputs."
        atol, rtol = tolerances
        return [*lines, comment, f"assert_close(got, want, atol={atol!r}, rtol={rtol!r}{mask})"]

    def _judged(self) -> torch.Tensor:
        """The elements that any correct kernel has to get right."""
        wrong, waive = self._wrong, self._failure.target.waive
        if not self._is_finite:
            if places.is_gradient(wrong.place) or any(key.startswith("EXC-01") for key in waive):
                return self._is_wrong
        judged = self._budgets.isfinite() & (wrong.ratios.cpu() <= 1)
        if self._is_finite:
            judged &= self._want.abs() < self._largest
        if (mask := self._seen.expected.masks.get(wrong.place)) is not None:
            judged &= mask.cpu()
        return judged | self._is_wrong

    def _tolerances(self, judged: torch.Tensor) -> tuple[float, float] | None:
        """An `atol` and `rtol` that cover every budget, and that the most wrong elements exceed."""
        size, budgets = self._want.abs()[judged], self._budgets[judged] * (1 + _EXACT)
        errors, shares = (self._got - self._want).abs()[judged], (budgets / size)[size > 0]
        options = []
        for share in (shares.min(), shares.median(), shares.max()) if len(shares) else (0,):
            rtol = _rounded_up(min(float(share), 0.5))
            atol = _rounded_up(float((budgets - rtol * size).max().clamp(min=0)))
            options.append((int((errors > atol + rtol * size).sum()), atol, rtol))
        shown, atol, rtol = max(options, key=lambda option: option[0])
        return (atol, rtol) if shown else None

    def _worst_elements(self, has_reference: bool) -> list[str]:
        ratios = (self._wrong.ratios.cpu() * self._is_wrong).flatten()
        count = min(_WORST_ELEMENTS, self._wrong.count)
        lines = ["# The worst elements, each with the error that rounding can explain there."]
        for flat in ratios.topk(count).indices:
            at = tuple(map(int, torch.unravel_index(flat, self._want.shape)))
            index = f"[{', '.join(map(str, at))}]" if at else ""
            want = f"want{index}" if has_reference else repr(float(self._want[at]))
            if self._is_finite:
                budget = float(f"{float(self._budgets[at]) * (1 + 2 * _EXACT):.4g}")
                lines += [f"assert_close(got{index}, {want}, atol={budget!r}, rtol=0)"]
            else:
                lines += [f"assert_same_nonfinite(got{index}, {want}, {self._largest!r})"]
        return lines

    def _values(self) -> list[tuple[float, float]]:
        """Triton's own interpreter computes wrongly in narrow dtypes, which is not the finding."""
        got, want, budgets = (x[self._is_wrong] for x in (self._got, self._want, self._budgets))
        slack = ((got - want).abs() / 2).maximum(budgets).nan_to_num(0, 0)
        return [*zip(got[:_MOST_VALUES].tolist(), slack[:_MOST_VALUES].tolist(), strict=True)]


def _rounded_up(number: float) -> float:
    """To two digits."""
    return float(decimal.Context(2, decimal.ROUND_UP).create_decimal(number))
