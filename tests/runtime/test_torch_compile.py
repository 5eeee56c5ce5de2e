"""What a kernel's call runs under `torch.compile` is the compiled code, or nothing."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.model.clock import Clock, Phase
from fuzzkern.model.executor import ExecRequest, When, verdict_of
from fuzzkern.runtime import torch_compile
from tests.support import ROOT, broken, case_of, verdict_on, write_harness


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def doubling(compiled, **options):
    inputs, dims = {"x": fk.tensor("N", contiguous=True)}, {"N": (2, 64)}
    declare = fk.target(
        reference=lambda x: x * 2, inputs=inputs, dims=dims, dtypes=["float32"], **options
    )
    return declare(lambda x: compiled(x))


def double(x):
    return x * 2


def miscompile(graph, example):
    return lambda *inputs: [y + 1 for y in graph(*inputs)]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_every_shape_is_compiled_and_few_graphs_are_kept(fullgraph, monkeypatch):
    monkeypatch.setattr(torch_compile, "_MOST_GRAPHS", 10)
    target = doubling(torch.compile(double, backend=miscompile, dynamic=False, fullgraph=fullgraph))
    kept = []
    for size in range(2, 24):
        assert broken(target, case_of(target, {"N": size})) == ["CMP-01:value"]
        kept.append(len(torch._dynamo.eval_frame._debug_get_cache_entry_list(double.__code__)))
    assert max(kept) == 10


def test_a_limit_that_was_reached_before_the_case_is_forgotten():
    compiled = torch.compile(double, backend=miscompile, dynamic=False)
    assert [compiled(torch.zeros(size))[0].item() for size in range(2, 12)] == [1] * 8 + [0] * 2
    assert broken(doubling(compiled)) == ["CMP-01:value"]


def test_our_dispatch_mode_is_not_compiled_at_a_graph_break():
    graphs = []

    def broken_up(x):
        torch._dynamo.skip_frame()
        return torch.empty_like(x).copy_(x) * 2

    def record(graph, example):
        graphs.append(graph)
        return graph

    assert broken(doubling(torch.compile(broken_up, backend=record))) == []
    assert graphs == []


def refuse(graph, example):
    raise NotImplementedError("no lowering")


def test_a_compile_error_is_a_finding_unless_it_would_be_suppressed():
    target = doubling(torch.compile(double, backend=refuse))
    assert broken(target) == ["RUN-01:exception"]
    with torch._dynamo.config.patch(suppress_errors=True):
        verdict = verdict_on(target)
    assert verdict.outcome == "invalid"
    assert "suppress_errors" in verdict.note and "no lowering" in verdict.note


def test_a_machine_with_no_compiler_is_no_finding():
    def lacking(graph, example):
        raise torch._inductor.exc.InvalidCxxCompiler

    verdict = verdict_on(doubling(torch.compile(double, backend=lacking)))
    assert verdict.outcome == "invalid" and "lacks a compiler" in verdict.note


@pytest.mark.parametrize("switch", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "force_eager"])
def test_compiled_code_that_is_turned_off_is_not_judged(switch, monkeypatch):
    if switch == "TORCHDYNAMO_DISABLE":
        monkeypatch.setenv(switch, "1")
    compiled = torch.compile(double, backend=miscompile)
    with (
        torch._dynamo.config.patch(disable=switch == "TORCH_COMPILE_DISABLE"),
        torch.compiler.set_stance(switch if switch == "force_eager" else "default"),
    ):
        assert compiled(torch.ones(2)).tolist() == [2, 2]
        verdict = verdict_on(doubling(compiled))
    assert verdict.outcome == "invalid" and switch in verdict.note


def test_a_function_that_its_author_leaves_eager_is_judged():
    assert verdict_on(doubling(torch.compile(double, disable=True))).outcome == "judged"


class Stopwatch(Clock):
    phase, pauses = Phase.IDLE, 0

    def enter(self, phase):
        self.phase = phase

    def pause(self, paused):
        self.pauses += 1 if paused else -1

    @property
    def is_running(self):
        return self.phase == Phase.KERNEL and not self.pauses


def test_compiling_either_pass_is_off_the_hang_clock_and_running_is_on_it(device):
    from torch._dynamo.backends.common import aot_autograd

    clock, events = Stopwatch(), []

    def compiler(name):
        def compile_graph(graph, example):
            events.append((f"compile {name}", clock.is_running))

            def run(inputs):
                events.append((f"run {name}", clock.is_running))
                return graph(*inputs)

            run._boxed_call = True
            return run

        return compile_graph

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    target = doubling(torch.compile(double, backend=backend), grad=["x"])
    request = ExecRequest(case_of(target), repeats=When.NEVER)
    where = "cuda:0" if device == "cuda" else device
    assert verdict_of(InProcessExecutor(target, where, clock), request).violations == ()
    assert events == [
        ("compile forward", False),
        ("run forward", True),
        ("compile backward", False),
        ("run backward", True),
    ]


@triton.jit
def double_kernel(x, out):
    tl.store(out + tl.program_id(0), tl.load(x + tl.program_id(0)) * 2)


def launch(x):
    out = torch.empty_like(x)
    double_kernel[(len(x),)](x, out)
    return out


@pytest.mark.interpreter
def test_an_interpreted_launch_breaks_the_graph():
    verdict = verdict_on(doubling(torch.compile(launch, backend="eager", fullgraph=True)))
    assert verdict.outcome == "invalid" and "needs a GPU" in verdict.note
    verdict = verdict_on(doubling(torch.compile(launch, backend="eager")))
    assert (verdict.violations, "launches" in verdict.exercised) == ((), True)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [double, launch])
def test_inductor_is_quiet_on_a_gpu(function):
    target = doubling(torch.compile(function), grad=["x"] * (function is double))
    for size in (5, 17):
        verdict = verdict_on(target, case_of(target, {"N": size}), "cuda")
        assert (verdict.outcome, verdict.violations) == ("judged", ())


def test_coverage_of_a_shared_helper_does_not_break_the_graph(fuzz, tmp_path):
    text = """
    def twice(x):
        return x * 2 if x.dim() else x + x

    def miscompile(graph, example):
        return lambda *inputs: [y + 1 for y in graph(*inputs)]

    compiled = torch.compile(lambda x: twice(x), backend=miscompile, fullgraph=True)

    @fk.target(reference=lambda x: x * 2 + 1, inputs={"x": fk.tensor("N", range=(1, 2))},
               dims={"N": (1, 8)}, dtypes=["float32"])
    def shared(x):
        return compiled(x) if len(x) > 1 else twice(x) + 1
    """
    outcome = fuzz(write_harness(tmp_path, text), cases=12, seed=1, workers=1)
    assert not outcome.findings
    assert outcome.targets[0].counts["judged"] == 12


def test_dynamo_is_not_imported_for_a_kernel_that_does_not_use_it():
    script = (
        "import sys, fuzzkern as fk\n"
        "from fuzzkern.backends import devices\n"
        "devices.prepare('cpu')\n"
        "from tests.support import verdict_on\n"
        "spec = dict(inputs={'x': fk.tensor('N')}, dims={'N': (1, 4)}, grad=['x'])\n"
        "target = fk.target(reference=lambda x: x * 2, name='twice', **spec)(lambda x: x + x)\n"
        "print(verdict_on(target).outcome, 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"judged False\n"
