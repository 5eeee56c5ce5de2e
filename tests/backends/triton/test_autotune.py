import pytest
import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import tracing
from fuzzkern.backends.triton.wrappers import config_constants, kernel_function
from fuzzkern.model.trace import Trace


@triton.jit
def report(out, limit: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(limit >= BLOCK)
    tl.store(out, tl.load(out) + BLOCK)


def tuned(pre_hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in (16, 32, 64)]
    return triton.autotune(configs, key=[], **options)(triton.heuristics({})(report))


def run(kernel, device, config, limit=64):
    out, trace = torch.zeros(1, device=device), Trace(config=config)
    with tracing(trace):
        kernel[(1,)](out, limit)
    return out.item(), trace


@pytest.mark.parametrize(("config", "block"), [(0, 16), (2, 64), (4, 32)])
def test_the_trace_picks_the_config_and_nothing_is_benchmarked(config, block, device):
    value, trace = run(tuned(), device, config)
    assert (value, trace.launches, trace.config_count) == (block, 1, 3)
    assert trace.configs["report"].startswith(f"BLOCK: {block},")


def test_the_first_config_runs_outside_tracing(device):
    out = torch.zeros(1, device=device)
    tuned()[(1,)](out, 64)
    assert out.item() == 16


def test_pruning_and_hooks(device):
    kernel = tuned(
        pre_hook=lambda named: named["out"].fill_(named["BLOCK"]),
        prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[1:]},
    )
    value, trace = run(kernel, device, config=0)
    assert (value, trace.config_count) == (64, 2)


def test_a_config_that_the_autotuner_would_skip_falls_through(device):
    assert run(tuned(), device, config=2, limit=32)[0] == 16
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure):
        run(tuned(), device, config=2, limit=8)


def test_looking_inside_wrappers():
    assert kernel_function(tuned()) is kernel_function(report) is report.fn
    assert kernel_function(run) is kernel_function(torch) is None
    assert config_constants(tuned()) == {16, 32, 64}
    assert config_constants(report) == config_constants(3) == set()
