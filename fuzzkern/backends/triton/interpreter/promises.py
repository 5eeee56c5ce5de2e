"""The interpreter's `tl.assume`, `tl.device_assert` and hints, which check what they are told."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from fuzzkern.backends.triton import hints
from fuzzkern.backends.triton.errors import genuine
from fuzzkern.backends.triton.interpreter.builder import builder, semantic
from fuzzkern.backends.triton.interpreter.running import kernel_frame, running
from fuzzkern.backends.triton.source import site
from fuzzkern.model.trace import FalsePromise


def assume(cond: Any, **compiler: Any) -> None:
    if not _data(cond).all():
        _record("assume")


def device_assert(cond: Any, msg: Any = "", mask: Any = None, **compiler: Any) -> None:
    """Only a debug build stops. In any other the kernel goes on, past a check that has failed."""
    failed = _data(cond) == 0
    if tl.core._unwrap_if_constexpr(mask) is not None:
        failed = failed & (_data(mask) != 0)
    if failed.any():
        _record("device_assert", may_fault=builder.options.debug)
        if builder.options.debug:
            text = tl.core._unwrap_if_constexpr(msg)
            raise genuine(RuntimeError(f"device-side assert triggered: {text}"))


def _hint(name: str, input: Any, values: Any, **compiler: Any) -> Any:
    if type(input) is not tl.tensor:  # A constant, or an integer argument that is 1.
        _hint(name, semantic.to_tensor(input), values)
        return input
    for claim in hints.claims(name, input, values):
        data = input.handle.data.astype(np.int64)
        holds = _starts_divide if name == "multiple_of" else _groups_follow
        if any(holds(data, axis, claim) for axis in claim.axes):
            continue
        if hints.may_be_ragged(name, input, running.function) and _is_ragged(data):
            if name != "multiple_of" or data[0] % claim.size == 0:
                continue
        _record(name, may_fault=True)
    return input


def _starts_divide(data: np.ndarray, axis: int, claim: hints.Claim) -> bool:
    """Whether, for some length of group, each group counts up from a multiple of the divisor.

    Then the low bits of each value are those of its position, and the bits above them are zero.
    """
    low_bits = claim.size - 1
    present = int(np.bitwise_or.reduce(data, None)) & low_bits
    astray = int(np.bitwise_or.reduce(data ^ _positions(data, axis, claim), None)) & low_bits
    return not astray or present < astray & -astray


def _groups_follow(data: np.ndarray, axis: int, claim: hints.Claim) -> bool:
    groups = np.moveaxis(data - _positions(data, axis, claim), axis, -1).reshape(-1, claim.size)
    return bool((groups == groups[:, :1]).all())


def _positions(data: np.ndarray, axis: int, claim: hints.Claim) -> np.ndarray:
    return (np.arange(data.shape[axis]) * claim.step).reshape(-1, *[1] * (data.ndim - axis - 1))


def _is_ragged(offsets: np.ndarray) -> bool:
    """Whether they count up from the first to the largest, whatever comes after that."""
    straight = offsets[0] + np.arange(offsets.size)
    return bool(((offsets == straight) | (straight > offsets.max())).all())


def _data(value: Any) -> np.ndarray:
    return semantic.to_tensor(value).handle.data


def _record(builtin: str, may_fault: bool = False) -> None:
    if running.trace.false_promise is None:
        frame, _ = kernel_frame()
        where = site(frame.f_code.co_filename, frame.f_lineno)
        running.trace.false_promise = FalsePromise(
            builtin, running.kernel, where, running.program, may_fault
        )


BUILTINS: dict[str, Callable[..., Any]] = {
    "assume": assume,
    "device_assert": device_assert,
    **{name: functools.partial(_hint, name) for name in hints.HINTS},
}
