"""Checks for a tiled case, whose tensors are too large for a script to copy or to compare whole."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fuzzkern.standalone.check import BUG, Check, Failure

_FAULT = r"CUDA error|\[CUDA\]"


def tiled_checks(failure: Failure) -> Iterator[Check]:
    """The worst element of a wrong result, and for a stray access also the crash that it causes."""
    seen, violation = failure.seen, failure.violation
    mismatches = sorted(seen.mismatches if seen else (), key=lambda m: m.place != violation.place)
    for wrong in mismatches:
        assert seen is not None
        if (worst := seen.run.worst.get(wrong.place)) is None or not wrong.wrong[worst.in_tile]:
            continue
        lines = [failure.placed(), "got = result_of(call_kernel, inputs, upstream)"]
        element = f"got[{', '.join(map(str, worst.at)) or '...'}], {worst.expected!r}"
        if wrong.kind == "swallowed":
            largest = torch.finfo(seen.expected.dtypes[wrong.place]).max
            lines += [f"assert_same_nonfinite({element}, {largest!r})"]
        else:
            budget = float(
                f"{1.01 * float(wrong.budgets.expand_as(wrong.wrong)[worst.in_tile]):.3g}"
            )
            lines += ["# The reference's value in float64, and the error that rounding explains."]
            lines += [f"assert_close({element}, atol={budget!r}, rtol=0)"]
        functions = [failure.result_function([wrong.place])]
        yield Check(lines, functions, f"{BUG}|{_FAULT}", may_crash=True)
        break
    if violation.gate in ("MEM-01", "MEM-02"):
        lines = [failure.placed(), failure.whole_call()]
        lines += ["if DEVICE != 'cpu':", "    torch.cuda.synchronize()"]
        yield Check(lines, sign=_FAULT, may_crash=True)
