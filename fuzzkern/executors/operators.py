"""OPS-01: checks the fake, schema and autograd registration of the custom operators in a run.

Each fake is run on every case, which launches nothing. opcheck calls the real operator twice more,
so it runs where that fake disagrees, and on the cases that get the costly checks.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fuzzkern.backends.gpu_checks import asks_for_a_gpu
from fuzzkern.harness.loading import user_frame
from fuzzkern.model.clock import Phase
from fuzzkern.model.trace import Trace, Unrunnable
from fuzzkern.model.verdict import Violation
from fuzzkern.runtime import backend, opcheck
from fuzzkern.runtime.kernel import Run, Runner, is_lost
from fuzzkern.runtime.operator_calls import OperatorCall
from fuzzkern.runtime.reference.dispatch import is_out_of_memory

TESTS = {
    "mutation": "test_schema",
    "alias": "test_schema",
    "autograd": "test_autograd_registration",
    "fake": "test_faketensor",
}
"""The test of opcheck's that finds each kind of violation."""
_COMPLAINTS = {
    "mutation": ("is not defined as mutable", "changes an argument against its schema"),
    "alias": (
        "not defined to alias|directly return inputs|alias unexpectedly",
        "returns an alias against its schema",
    ),
    "autograd": ("does not have an autograd kernel", "has no autograd registration"),
    "fake": ("on FakeTensor and concrete Tensors, found", "differs from its fake implementation"),
}
"""opcheck's words for each kind, and ours. Any other exception means that it could not tell."""


class OperatorReport(NamedTuple):
    violations: tuple[Violation, ...] = ()
    exercised: tuple[str, ...] = ()
    """For `Verdict.exercised`: "operators" if opcheck gave an answer on every call."""
    gap: str = ""
    """Why it could not, if it tried."""


class _CannotTell(Exception):
    """opcheck failed for a reason of its own."""


def check_operators(runner: Runner, run: Run, is_due: Callable[[], bool]) -> OperatorReport:
    """Checks the calls that a run made. Raises Unrunnable if the device is lost meanwhile."""
    if not run.operator_calls or run.error or run.device_lost or run.trace.bad_access:
        return OperatorReport()
    found: dict[tuple[str, str], Violation] = {}
    thorough, gap = is_due(), ""
    checks = [_fake]
    if thorough:
        checks += [_schema, _autograd] if _differentiates_a_fallback(run) else [_schema]
    for call in run.operator_calls:
        for check in checks:
            try:
                if violation := _as_a_kernel(runner, check, call, thorough):
                    found.setdefault((violation.kind, violation.site), violation)
            except _CannotTell as reason:
                gap = f"{call.operator.name()} could not be checked for OPS-01: {reason}"
    return OperatorReport(tuple(found.values()), ("operators",) * (thorough and not gap), gap)


def _differentiates_a_fallback(run: Run) -> bool:
    """Whether a gradient flows through an operator that has no autograd registration."""
    nodes: list[Any] = [getattr(output, "grad_fn", None) for output in run.outputs.values()]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return any("NotImplemented" in node.name() for node in seen if node is not None)


def _as_a_kernel(
    runner: Runner,
    check: Callable[[OperatorCall, bool], Violation | None],
    call: OperatorCall,
    thorough: bool,
) -> Violation | None:
    """Runs a check with the kernel's autotune config and its time limit."""
    clock, device = runner.clock, runner.call.device
    trace = Trace(
        config=runner.call.config,
        progress=lambda: clock.enter(Phase.KERNEL),
        compiling=clock.pause,
    )
    clock.enter(Phase.KERNEL)
    try:
        with backend.tracing(trace), runner.hooks.around_pass():
            return check(call, thorough)
    except Exception as error:
        if is_lost(device):
            raise Unrunnable("the device failed while opcheck called an operator") from error
        if is_out_of_memory(error):
            raise
        raise _CannotTell(_first_line(error)) from error
    finally:
        clock.enter(Phase.OURS)


def _fake(call: OperatorCall, thorough: bool) -> Violation | None:
    if not opcheck.has_fake(call.operator):
        return None
    try:
        agrees = opcheck.fake_agrees(call)
    except Exception as error:
        frame = user_frame(error)
        if frame is None or asks_for_a_gpu(error):
            raise
        what = f"runs, but its fake implementation raises {_first_line(error)}"
        return _violation(call, "fake", what, f"{frame.filename}:{frame.lineno}")
    return _complaint(call, "fake") if thorough or not agrees else None


def _schema(call: OperatorCall, thorough: bool) -> Violation | None:
    return _complaint(call, "mutation", "alias")


def _autograd(call: OperatorCall, thorough: bool) -> Violation | None:
    return _complaint(call, "autograd")


def _complaint(call: OperatorCall, *kinds: str) -> Violation | None:
    """Runs the test that finds these kinds."""
    try:
        opcheck.opcheck(call, TESTS[kinds[0]])
    except Exception as error:
        for kind in kinds:
            theirs, ours = _COMPLAINTS[kind]
            if re.search(theirs, str(error)):
                detail = str(error).rpartition(", found ")[2].partition(". This ")[0]
                return _violation(call, kind, f"{ours}: {detail}")
        raise
    return None


def _violation(call: OperatorCall, kind: str, what: str, location: str = "") -> Violation:
    name = call.operator.name()
    return Violation("OPS-01", kind, name, f"the operator {name} {what}"[:2000], name, location)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
