"""Recurrent, deep and random tasks: what is inferred, and the short cuts that make them quick."""

import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

from fuzzkern.audit.candidate import Candidate
from fuzzkern.audit.cases import ordinary
from fuzzkern.audit.pair import pair_target
from fuzzkern.audit.session import Session
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.model.clock import Clock
from fuzzkern.model.executor import Effort, ExecRequest, verdict_of
from fuzzkern.model.trace import Unrunnable
from fuzzkern.oracle.operators import decomposition
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.reference import convolution
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.synth.dry_run import DryRun, on_meta
from fuzzkern.synth.plan import Link
from fuzzkern.synth.reference import Reference
from fuzzkern.synth.survey import survey
from fuzzkern.synth.task import Task
from tests.audit import pairs

SEQUENCE = "steps, batch = 512, 3\ndef get_inputs(): return [torch.rand(steps, batch, 4)]\n"


def task_of(folder, *forward, **parts):
    (path := folder / "task.py").write_text(pairs.reference(*forward, **parts))
    return Task(path)


def plan_of(task):
    return survey(task, "cpu", 2**31, lambda: None)


def target_of(folder, task, plan, forward, **parts):
    (path := folder / "candidate.py").write_text(pairs.candidate(forward, **parts))
    load = functools.cache(lambda: Candidate(path, folder / "builds", task))
    return pair_target("pair", Reference(task, plan), load, str(path))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(4, 6, proj_size=2),
        lambda: nn.GRU(4, 6, 3),
        lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_dry_recurrence_has_the_real_shapes(make):
    def forms():
        output, states = (model := make())(torch.zeros(5, 3, 4))
        states = states if isinstance(states, tuple) else [states]
        cells = (3 if model.batch_first else 5) * len(states[0])
        return [output.shape, output.is_contiguous(), *(x.shape for x in states)], cells

    with on_meta(run := DryRun()):
        dry, _ = forms()
    assert (dry, run.cells) == forms()


def test_a_deep_recurrence_gets_short_sequences_and_is_not_widened(tmp_path):
    init = "self.gru = nn.GRU(4, 4, 3, bidirectional=True)"
    task = task_of(tmp_path, "return self.gru(x)[0]", init=init, sizes=SEQUENCE)
    plan = plan_of(task)
    assert (plan.reduced["steps"], plan.longest, plan.loops) == (8, {"steps": 32}, True)
    target = target_of(tmp_path, task, plan, "return x")
    call = build_call(target, ordinary(plan, target.domain, plan.smaller), "cpu")
    assert not run_reference(target, call, float("inf")).widened


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_gpus_fused_cells_are_taken_apart_for_witnesses(kind, bias):
    cell = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[kind](3, 5, bias).double()
    x, h, c = (torch.randn(2, n, dtype=torch.float64) for n in (3, 5, 5))
    parts = decomposition(getattr(torch.ops.aten, f"_thnn_fused_{kind}_cell").default)
    state = c if kind == "lstm" else h
    got = parts(x @ cell.weight_ih.T, h @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh)
    torch.testing.assert_close(got, cell(x, (h, c) if kind == "lstm" else h))


@pytest.mark.parametrize(
    ("sizes", "taps", "stride", "padding", "dilation", "groups"),
    [
        ((9,), (3,), [2], [1], [1], 2),
        ((7, 8), (3, 2), [2, 1], [0, 2], [1, 3], 1),
        ((5, 5), (1, 1), [2], [0], [1], 2),
        ((4, 5, 6), (2, 3, 1), [1, 2, 3], [1], [2, 1, 1], 1),
    ],
)
def test_a_batched_convolution_is_torchs(
    sizes, taps, stride, padding, dilation, groups, monkeypatch
):
    monkeypatch.setattr(convolution, "_MOST_UNFOLDED", 2000)
    x = torch.randn(4, 12, *sizes, dtype=torch.float64).transpose(0, 1)[1:]
    x[2, 1].view(-1)[0] = torch.nan
    weight = torch.randn(6, 4 // groups, *taps, dtype=torch.float64)
    bias = torch.randn(6, dtype=torch.float64) if groups == 1 else None
    given = x, weight, bias, stride, padding, dilation, False, [0], groups
    assert convolution.gains(*given)
    assert not convolution.gains(x[:, :3], *given[1:])
    want = torch.ops.aten.convolution(*given)
    torch.testing.assert_close(convolution.batched(*given), want, equal_nan=True)


DEEP = "self.layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(16)))\n"


def test_a_deep_model_is_built_again_only_if_a_dry_run_changed_it(tmp_path):
    def models(forward):
        task = task_of(tmp_path, forward, init=DEEP + "self.cache = []")
        runs = [task.dry_run(((0, rows),)) for rows in (3, 5)]
        assert [run.error for run in runs] == [None, None]
        return len({id(run.state["layers.0.bias"]) for run in runs})

    assert models("return self.layers(x)") == 1
    assert models("self.cache.append(x)\nreturn torch.stack(self.cache)") == 2


def test_kept_parameters_follow_the_case(tmp_path):
    task = task_of(tmp_path, "return self.layers(x)", init=DEEP)
    plan = plan_of(task)
    plan = replace(plan, links={name: Link(entry.path) for name, entry in plan.state.items()})
    target = target_of(tmp_path, task, plan, "return x")
    case = ordinary(plan, target.domain, plan.reduced)
    cases = case, case.with_dims({"rows": 3}), replace(case, seed=1), replace(case, dtype="float16")
    first, resized, seeded, half = (
        build_call(target, each, "cpu").arguments["layers_0_bias"].values for each in cases
    )
    assert resized is first and not torch.equal(seeded, first)
    assert torch.equal(half, first.half())


NOISY = "a, b = (torch.randn(x.shape, dtype=x.dtype) for _ in range(2))\nreturn x * a + b"


@pytest.mark.parametrize(
    ("forward", "outcome", "is_wrong"),
    [
        ("b = torch.randn(x.shape)\nreturn b + torch.randn(x.shape) * x", "judged", False),
        (NOISY.replace("+ b", "- b"), "judged", True),
        ("return x * torch.randn(x.shape) + 0.5", "invalid", False),
    ],
)
def test_a_candidate_shares_the_draws_of_forward(tmp_path, forward, outcome, is_wrong):
    plan = plan_of(task := task_of(tmp_path, NOISY))
    target = target_of(tmp_path, task, plan, forward)
    case = ordinary(plan, target.domain, plan.reduced)
    executor = InProcessExecutor(target, "cpu")
    for effort in (Effort.SEARCH, Effort.SEARCH, Effort.CONFIRM):
        verdict = verdict_of(executor, ExecRequest(case, effort=effort))
        assert (verdict.outcome, bool(verdict.violations)) == (outcome, is_wrong)
    assert ("does not share" in verdict.note) == (outcome == "invalid")


@pytest.mark.parametrize("noise", ["random.random()", "F.dropout(x, 0.5, True)"])
def test_other_draws_cannot_be_shared(tmp_path, noise):
    task = task_of(tmp_path, f"return torch.randn_like(x) + {noise}", before="import random\n")
    with pytest.raises(Unrunnable, match="draws random numbers"):
        plan_of(task)


def test_a_square_weights_form_is_found_at_other_sizes(tmp_path):
    sizes = "def get_inputs(): return [torch.rand(8, a)]\ndef get_init_inputs(): return [a, b]\n"
    parts = {"options": "a, b", "init": "self.fc = nn.Linear(a, b, bias=False)"}
    task = task_of(tmp_path, "return self.fc(x)", sizes="a, b = 16, 16\n" + sizes, **parts)
    parts["init"] = "self.w = nn.Parameter(torch.randn(a, b))"
    (path := tmp_path / "candidate.py").write_text(pairs.candidate("return x @ self.w", **parts))
    session = Session("cpu", Clock(), str(task.path), str(path), str(tmp_path / "harness.py"))
    plan = plan_of(task)
    match = session.match(plan.to_json(), plan.reduced)
    assert (match["doubt"], match["guesses"][0]["fc_weight"]["form"]) == ("", "transposed")
