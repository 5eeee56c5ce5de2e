"""Launchers that were written for a GPU run on a CPU, and nothing else believes in that GPU."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.backends import devices
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.sources import Source
from fuzzkern.model.executor import Effort, ExecRequest, verdict_of
from fuzzkern.workers.catalogue import describe
from fuzzkern.workers.executor import WorkerExecutor
from fuzzkern.workers.settings import Limits
from tests.support import write_harness, write_row_sum

QUERIES = """
import triton, triton.language as tl
from triton.runtime import driver
from torch.cuda import get_device_name

SMS = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
DEVICE = driver.active.get_active_torch_device()
assert driver.active.get_current_target().arch == 90 and "H100" in get_device_name()
assert driver.active.utils.get_device_properties(DEVICE.index)["multiprocessor_count"] == SMS

@triton.jit
def double_kernel(x, y, n, STEP: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(y + at, STEP * tl.load(x + at, mask=at < n), mask=at < n)

@fk.target(reference=lambda x: 2 * x, inputs={{"x": fk.tensor("N")}}, dims={{"N": (1, 64)}})
def double(x):
    assert x.device == DEVICE and not torch.cuda.is_available()
    major, _ = torch.get_device_module().get_device_capability(x.device)
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.current_stream()):
        double_kernel[(1,)](x, y := torch.empty_like(x), len(x), major - {less})
    torch.cuda.Stream(device="cuda:0", priority=-1).wait_event(torch.cuda.Event(True))
    torch.cuda.synchronize()
    return y
"""
INSISTS = """
assert torch.cuda.is_available()
TWO = torch.tensor(2.0, device="cuda")

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.device.type != "cuda":
            raise ValueError("unsupported")
        return torch.empty(x.shape, dtype=x.dtype, device="cuda").copy_(x * TWO.cuda())

    @staticmethod
    def backward(ctx, gradient):
        assert (
            gradient.is_cuda
        )
        return gradient * {factor}

@fk.target(reference=lambda x: 2 * x, inputs={{"x": fk.tensor("8")}}, grad=["x"])
def double(x):
    return Double.apply(x)
"""


@pytest.fixture
def judge(zygote):
    def run(harness):
        (target,) = describe(zygote, Source(str(harness)))
        executor = WorkerExecutor(target, Limits(), None)
        try:
            request = ExecRequest(nominal_case(target.domain), effort=Effort.SEARCH)
            verdicts = [verdict_of(executor, request) for _ in range(2)]
        finally:
            executor.close()
        assert verdicts[0].outcome == verdicts[1].outcome
        return verdicts[0]

    return run


def gates(verdict):
    assert verdict.outcome == "judged", verdict.note
    return [violation.gate for violation in verdict.violations]


@pytest.mark.parametrize(("less", "broken"), [(7, []), (6, ["CMP-01"])])
def test_queries_at_import_and_in_the_call_are_answered(judge, tmp_path, less, broken):
    assert gates(judge(write_harness(tmp_path, QUERIES.format(less=less)))) == broken


@pytest.mark.parametrize(("factor", "broken"), [(2, []), (3, ["CMP-02"])])
def test_a_launcher_that_insists_on_cuda_tensors_is_judged(judge, tmp_path, factor, broken):
    assert gates(judge(write_harness(tmp_path, INSISTS.format(factor=factor)))) == broken


@pytest.mark.parametrize(
    "body",
    [
        "if x.is_cuda or torch.cuda.is_available(): y = -y",
        "try: y = y * torch.cuda.get_device_capability()[0]\nexcept Exception: pass",
        # As torch's own code sees it.
        "assert x.is_cuda\ny = y + eval('x.is_cuda or torch.cuda.is_available()')",
    ],
)
def test_code_with_a_cpu_path_keeps_it(judge, tmp_path, body):
    assert gates(judge(write_row_sum(tmp_path, body))) == []


def test_a_check_that_would_fail_on_a_gpu_too_is_a_finding(judge, tmp_path):
    assert gates(judge(write_row_sum(tmp_path, "assert x.is_cuda and N < 2"))) == ["RUN-01"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("assert x.is_cuda\ntorch.cuda.CUDAGraph()", "needs a GPU"),
        ("torch.cuda.get_device_properties(0).pci_bus_id", "needs a GPU"),
        ("assert torch.cuda.get_device_capability() >= (10, 0)", "FUZZKERN_CPU_ARCH"),
        ("assert x.is_cuda\nfrom markupsafe._speedups import _escape_inner as f\nf('')", "calls"),
    ],
)
def test_what_a_fake_gpu_cannot_do_is_no_finding(judge, tmp_path, body, reason):
    verdict = judge(write_row_sum(tmp_path, body))
    assert (verdict.outcome, verdict.violations) == ("invalid", ())
    assert reason in verdict.note


@pytest.mark.interpreter
def test_check_leaves_the_callers_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("FUZZKERN_CPU_ARCH", "sm_100")
    before = torch.cuda.get_device_capability
    harness = write_row_sum(tmp_path, "y = y * (torch.cuda.get_device_capability() == (10, 0))")
    fk.check(harness, {"x": torch.ones(2, 3)}, device="cpu")
    assert torch.cuda.get_device_capability is before


def test_an_unknown_architecture_is_refused(monkeypatch):
    monkeypatch.setenv("FUZZKERN_CPU_ARCH", "sm_9")
    with pytest.raises(fk.UsageError, match=r"FUZZKERN_CPU_ARCH.*sm_90"):
        devices.prepare("cpu")
