"""Whom the runner blames for an exception, where the backward pass runs, and the two-run path."""

import contextvars
import errno
import os
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.backends.triton import compiled
from fuzzkern.errors import HarnessError
from fuzzkern.model.blame import OwnFailure
from fuzzkern.model.clock import Clock
from fuzzkern.model.trace import BadAccess, KernelId, Launch, Mode, SourceLine, Trace
from fuzzkern.runtime.backend import current_trace, possible_features
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.kernel import Conditions, Runner
from fuzzkern.runtime.modes import GuardedAllocations, Meter
from fuzzkern.runtime.reference.expected import run_reference
from tests.support import broken, case_of, verdict_on


def doubling(kernel, **options):
    inputs = {"x": fk.tensor("N", contiguous=True)}
    declare = fk.target(reference=lambda x: x * 2, inputs=inputs, dims={"N": (1, 8)}, **options)
    return declare(kernel)


def runner_for(target, device="cpu"):
    call = build_call(target, case_of(target), device)
    return Runner(target, call, run_reference(target, call, 1e9), Clock(), 1e9)


@triton.jit
def double(x, out):
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) * 2)


def forgiving(x):
    try:
        double[(len(x),)](x, out := torch.empty_like(x))
    except Exception:
        return x * 2
    return out


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "ours",
    [
        "runtime.modes.bits",
        "runtime.modes.OPERATOR_COST",
        "backends.triton.interpreter.memory.resolve",
        "backends.triton.interpreter.launch.Bounds",
    ],
)
def test_a_bug_in_a_mode_or_the_interpreter_is_ours_whatever_the_kernel_catches(ours, monkeypatch):
    runner = runner_for(doubling(forgiving))
    monkeypatch.setattr(f"fuzzkern.{ours}", None)
    with pytest.raises(OwnFailure, match="NoneType"):
        runner.run(Conditions(fresh_poison=0))


def test_a_bug_in_the_autotuners_hook_is_ours(device, monkeypatch):
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])(double)
    target = doubling(lambda x: tuned[(len(x),)](x, torch.empty_like(x)))
    runner = runner_for(target, "cuda:0" if device == "cuda" else device)
    monkeypatch.setattr("fuzzkern.backends.triton.autotune.Choice", None)
    with pytest.raises(OwnFailure):
        runner.run(Conditions())


def test_an_exception_after_a_waived_stray_access_is_still_a_finding():
    def kernel(x):
        current_trace().bad_access = BadAccess("read", "stand_in", "", 1, "", "x", 9, (0, 0, 0))
        raise ValueError

    assert broken(doubling(kernel)) == ["MEM-01:read"]
    assert broken(doubling(kernel, waive={"MEM-01": "padding"})) == ["RUN-01:exception"]


def test_running_out_of_memory_for_guard_zones_is_not_our_failure(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("no room")

    runner = runner_for(doubling(lambda x: torch.empty_like(x)))
    monkeypatch.setattr("fuzzkern.runtime.modes.Buffer", exhausted)
    assert isinstance(runner.run(Conditions()).error, torch.OutOfMemoryError)


def test_a_librarys_operator_may_share_a_name_with_one_of_torchs():
    library = torch.library.Library("fuzzkern_test", "DEF")
    library.define("mm(Tensor x, int times) -> Tensor")
    library.impl("mm", lambda x, times: x * times, "CPU")
    with Meter("cpu") as meter:
        assert torch.ops.fuzzkern_test.mm(torch.tensor([1.0]), 2).item() == 2
    assert meter.cost > 0


def test_a_module_that_is_missing_at_the_call_is_a_harness_error():
    def kernel(x):
        import no_such_kernel_library  # noqa: F401

    with pytest.raises(HarnessError, match=r"test_runner.py:\d+: .*no_such_kernel_library"):
        verdict_on(doubling(kernel))


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EFBIG, errno.EDQUOT])
def test_a_write_that_the_machine_refuses_is_no_finding(number):
    def kernel(x):
        try:
            raise OSError(number, os.strerror(number))
        except OSError as error:
            raise RuntimeError("cannot log") from error

    verdict = verdict_on(doubling(kernel))
    assert (verdict.outcome, verdict.violations) == ("invalid", ())
    assert os.strerror(number) in verdict.note


def test_a_file_that_the_kernel_lacks_is_a_finding(tmp_path):
    assert broken(doubling(lambda x: (tmp_path / "absent").read_text())) == ["RUN-01:exception"]


def with_backward(scale, before=lambda: None):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (before(), x * 2)[1])
        backward = staticmethod(lambda ctx, gradient: gradient * scale())

    return doubling(lambda x: Double.apply(x), grad=["x"])


def test_the_backward_pass_sees_no_thread_local_state_of_the_forward_pass(device):
    local, variable = threading.local(), contextvars.ContextVar("scale", default=0)
    by_thread = with_backward(lambda: local.scale, lambda: setattr(local, "scale", 2))
    assert broken(by_thread, device=device) == ["RUN-01:exception"]
    by_context = with_backward(variable.get, lambda: variable.set(2))
    assert broken(by_context, device=device) == ["CMP-02:value"]


def test_the_backward_pass_keeps_its_own_state_and_gets_guarded_memory(device):
    local, calls = threading.local(), []

    def scale():
        if not calls:
            local.scale = 2
        calls.append(None)
        return local.scale

    assert broken(with_backward(scale), device=device) == []
    assert len(calls) > 1
    unwritten = with_backward(lambda: torch.empty(1, device=device))
    assert "MEM-02:uninitialised" in broken(unwritten, device=device)


def two_runs(feedbacks, bad_access=None, **options):
    """Runs a stand-in kernel that gives zeros with probes. Returns its calls too."""
    function = SimpleNamespace(__name__="stand_in", params=(), fn=forgiving)
    calls = []

    def kernel(x):
        trace = current_trace()
        calls.append("probed" if trace.probed else "plain")
        for feedback in feedbacks if trace.probed else ["launch only: not probed"]:
            why_plain = feedback.partition(": ")[2]
            compiled._record(trace, function, SimpleNamespace(asm={}), {}, why_plain)
        if trace.probed and "probes" in feedbacks:
            trace.features.add("stand_in:1:if")
            trace.bad_access = bad_access
            return x * 0
        return x * 2

    runner = runner_for(doubling(kernel, **options))
    run = runner.first_run(Conditions(), profiled=False)
    wanted = runner.expected.results
    right = bool(run.results) and all(
        got.double().equal(wanted[p]) for p, got in run.results.items()
    )
    return calls, right, run.trace


@pytest.mark.parametrize(
    "feedbacks", [["probes"], ["probes", "launch only: x"], ["launch only: x", "probes"]]
)
def test_values_come_from_a_plain_run_if_any_launch_had_probes(feedbacks):
    calls, right, trace = two_runs(feedbacks)
    assert (calls, right, trace.features) == (["probed", "plain"], True, {"stand_in:1:if"})
    assert trace.feedback == {"stand_in": min(feedbacks)}


def test_one_run_is_enough_if_no_launch_had_probes():
    assert two_runs(["launch only: x"])[:2] == (["probed"], True)


def test_a_stray_access_stops_the_plain_run_unless_it_is_waived():
    bad = BadAccess("read", "stand_in", "", 1, "", "x", 9, (0, 0, 0))
    assert two_runs(["probes"], bad)[:2] == (["probed"], False)
    calls, right, trace = two_runs(["probes"], bad, waive={"MEM-01:read": "padding"})
    assert (calls, right, trace.bad_access) == (["probed", "plain"], True, bad)


def test_a_checked_run_knows_computed_tensors_for_as_long_as_they_live():
    def names():
        return sorted(name.split()[-1] for name, _ in trace.computed.values())

    trace, x = Trace(probed=True), torch.ones(6, dtype=torch.float16)
    allocations = GuardedAllocations("cpu", trace, 0xFF, 0xFF)
    allocations._notes_computed = True  # As on a GPU.
    with allocations:
        view, top = (x * 2)[1:], x.view(2, 3).max(1).indices
        x.add_(torch.zeros(6))
    assert names() == ["max()", "mul()"]
    assert trace.computed[view.untyped_storage()] == ("the tensor from mul()", 2)
    del view
    assert names() == ["max()"] and len(top) == 2


@pytest.mark.parametrize(
    ("line", "location", "ending"), [(7, "k.cu:7", ": k.cu:7"), (0, "", "with -lineinfo)")]
)
def test_a_stray_access_without_its_source_or_line_says_what_is_known(line, location, ending):
    def kernel(x):
        current_trace().bad_access = BadAccess("read", "k", "k.cu", line, "", "x", 9, (0, 0, 0))
        return 2 * x

    (found,) = verdict_on(doubling(kernel)).violations
    assert found.location == location and found.message.endswith(ending)


def test_a_kernel_with_another_backends_probes_has_only_that_ones_features():
    trace, site = Trace(), SourceLine("k.py", 3, "if n:")
    trace.record(Launch(KernelId("triton", "k", kernel_with_a_branch.fn), Mode.PLAIN))
    assert possible_features(trace)
    probed = type("Rewritten", (), {"sites": {"k.py:3:if": site}})
    trace.record(Launch(KernelId("cuda", "k", probed), Mode.INSTRUMENTED))
    assert possible_features(trace) == {"k.py:3:if": site}


@triton.jit
def kernel_with_a_branch(x, n):
    if n:
        tl.store(x, 0.0)
