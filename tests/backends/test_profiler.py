import pytest
import torch
from torch.profiler import ProfilerActivity

from fuzzkern.backends.profiler import PROFILER, launches_in
from fuzzkern.execution.launches import launch_features
from fuzzkern.model.trace import Trace
from fuzzkern.runtime.backend import tracing


def event(name, grid=(1, 1, 1)):
    return {"cat": "kernel", "name": name, "args": {"grid": grid, "block": [32, 4, 1]}}


def test_names_and_shapes_are_bucketed():
    events = [
        event("void (anonymous namespace)::softmax<float, 4>(float*)", (5, 2, 1)),
        event("void at::native::elementwise<4, at::native::FillFunctor<float>>(int)"),
        event("triton_kernel"),
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel"},
    ]
    (launch,) = launches_in(events, Trace(feedback={"triton_kernel": "probes"}))
    found = launch.features
    (variant,) = found - {"launch:softmax:grid<=16", "launch:softmax:block<=256"}
    assert variant.startswith("launch:softmax:")
    assert len(found) == 3


@pytest.mark.interpreter
def test_without_a_gpu_nothing_is_added():
    with launch_features(trace := Trace()):
        torch.ones(4).softmax(0)
    assert not trace.features


@pytest.mark.gpu
def test_library_kernels_are_seen():
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        pytest.skip("needs CUPTI")

    def seen(rows, columns):
        x = torch.ones(rows, columns, device="cuda")
        with tracing(trace := Trace(profiled=True)):
            x.softmax(-1)
        return trace.features

    small, *repeats = (seen(4, 8) for _ in range(8))
    assert any("softmax" in f and ":grid<=" in f for f in small), (small, vars(PROFILER))
    assert repeats == [small] * 7, vars(PROFILER)
    assert seen(4096, 4096) != small
