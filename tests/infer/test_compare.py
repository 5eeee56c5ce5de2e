"""`fk.compare` as a test would use it. Most run in this process, which saves starting a worker."""

import os
import random
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.infer import hosts
from fuzzkern.infer.comparison import ContractWarning

BLOCK = 8


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(4, 16, device=device)


def run(*args, cases=4, options=(), **kwargs):
    """The comparison, whether it passed or not."""
    options = {"isolate": False, "cases": cases, "seed": 1, "timeout": 120, **dict(options)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ContractWarning)
        try:
            return fk.compare(*args, **kwargs, fuzzkern=options)
        except AssertionError as error:
            assert not error.comparison.passed
            return error.comparison


def row_sum(x):
    return x.sum(-1)


def drops_tail(x):
    return x[:, : x.shape[1] // BLOCK * BLOCK].sum(-1)


def test_a_wrong_result_at_another_size_raises_with_the_smallest_case(x):
    with pytest.raises(AssertionError) as raised:
        fk.compare(drops_tail, row_sum, x, cases=4, seed=1, fuzzkern={"isolate": False})
    assert "M=1 N=1 float32" in str(raised.value) and "N % 8" in str(raised.value)


def test_a_sound_closure_passes_and_nothing_of_the_callers_changes(x, capsys):
    scale, before = 3.0, x.clone()

    def kernel(pair, bias=None, *, dtype, seed, tile):
        torch.rand(1), random.random()
        return {"sum": (pair[0] + pair[1]).mul(scale * seed).to(dtype)}

    def reference(pair, bias=None, *, dtype, seed):
        return {"sum": (scale * seed * sum(pair)).to(dtype)}

    args = [x.requires_grad_(), torch.randn_like(x)], None
    states = torch.get_rng_state(), random.getstate()
    found = run(kernel, reference, *args, dtype=torch.float32, seed=3, tile=8)
    assert found.passed and found.counts["inside"] and found.declaration.grad == ("pair_0",)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert torch.equal(x, before) and x.grad is None
    assert '"pair_1": fk.tensor("M N"' in capsys.readouterr().out


def test_a_failure_that_needs_a_layout_is_a_warning_unless_strict(x):
    def ignores_strides(x):
        dense = x.permute(sorted(range(2), key=x.stride, reverse=True))
        return dense.reshape(x.shape) + 0

    options = {"isolate": False, "cases": 10, "seed": 1}
    with pytest.warns(ContractWarning, match="OUTSIDE THE OBSERVED CONTRACT.*\n  x "):
        found = fk.compare(ignores_strides, torch.clone, x, fuzzkern=options)
    assert found.outside and not found.findings
    found.strict = True
    with pytest.raises(AssertionError, match="OUTSIDE"):
        found.check()


def test_a_refusal_of_another_size_is_no_finding(x):
    def kernel(x):
        assert x.shape[1] % 16 == 0
        return x.sum(-1)

    found = run(kernel, row_sum, x, cases=8)
    assert found.passed and found.outside[0].needs == ("a size that it refuses, N=15",)


def test_the_example_itself_is_judged(x):
    x[0, 0] = 0.125
    found = run(lambda x: torch.where(x == 0.125, 0, x), torch.clone, x)
    assert not found.passed and "the example call" in str(found)


def test_values_with_unseen_structure_are_kept(x):
    symmetric = x.T @ x
    found = run(lambda a, y: y @ a.T, lambda a, y: y @ a, symmetric, x, cases=6)
    assert found.passed and found.counts["inside"]
    assert [name for name, spec in found.declaration.inputs.items() if spec.held] == ["a"]


def test_an_update_in_place_is_compared_and_a_scratch_input_is_reported(x):
    def reference(x):
        x.mul_(2)

    before = x.clone()
    assert run(lambda x: reference(x), reference, x).passed
    assert "updated x" in run(lambda x: reference(x[1:]), reference, x).failing[0].violation.message
    scratch = run(lambda x: x.mul_(2) + 0, lambda x: x * 2, x)
    assert scratch.passed and 'inplace=["x"]' in scratch.outside[0].needs[0]
    assert not run(lambda x: x.mul_(2) + 0, lambda x: x * 2, x, options={"inplace": []}).passed
    assert torch.equal(x, before)


def test_modules_share_their_parameters_whose_gradients_are_judged(x):
    class Scale(torch.nn.Module):
        def __init__(self, name, weigh):
            super().__init__()
            self.weigh = weigh
            self.register_parameter(name, torch.nn.Parameter(torch.ones(16, device=x.device)))

        def forward(self, x):
            return x * self.weigh(getattr(self, "gamma", getattr(self, "weight", None)))

    reference = Scale("weight", lambda w: w)
    assert run(Scale("gamma", lambda w: w + 0).forward, reference, x).passed
    found = run(Scale("gamma", lambda w: 2 * w - w.detach()), reference, x)
    assert found.failing[0].violation.place == "gradient of gamma"
    assert reference.weight.grad is None


def test_rounded_intermediates_are_reported_unless_a_precision_is_stated(x):
    def rounds(x):
        return (x * 7.3).exp()

    found = run(rounds, lambda x: rounds(x.float()).to(x.dtype), x.bfloat16())
    assert found.passed and found.declaration.terms["precision"] == "dtype"
    assert not run(rounds, rounds, x.bfloat16(), options={"precision": "float32"}).passed


def test_min_severity_lets_a_slight_error_pass(x):
    found = run(lambda x: x * 1.00001, torch.clone, x, cases=1, options={"min_severity": "major"})
    assert found.passed and [finding.severity for finding in found.findings] == ["minor"]


def test_it_is_never_silent_if_nothing_was_tested(x):
    found = run(lambda x: x.detach() + 1, lambda x: x.detach() + 1, x.requires_grad_())
    assert not found.passed and "NOT TESTED" in str(found)


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        ((row_sum, row_sum, 3), {}, "no tensor"),
        ((row_sum, "row_sum", torch.ones(2)), {}, "must be callable"),
        ((row_sum, row_sum, torch.ones(2)), {"precision": "tf32"}, "takes an argument 'precision'"),
        ((row_sum, row_sum, torch.ones(2)), {"seconds": -1}, "seconds must be"),
        ((row_sum, row_sum, torch.ones(2)), {"fuzzkern": {"stric": 1}}, "strict"),
        ((row_sum, row_sum, torch.ones(2) * 1j), {}, "x: unknown dtype"),
        ((row_sum, F.linear, torch.ones(2)), {"fuzzkern": {"isolate": False}}, "reference fails"),
    ],
)
def test_wrong_usage_names_its_cause(arguments, keywords, cause):
    with pytest.raises(fk.UsageError, match=cause):
        fk.compare(*arguments, **keywords)


def test_a_crash_at_another_size_is_a_finding_and_the_caller_lives(x):
    def kernel(x):
        if x.shape[1] < 16:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x.sum(-1)

    found = run(kernel, row_sum, x[:1], options={"isolate": True})
    assert (found.failing[0].gate, found.failing[0].kind) == ("RUN-01", "signal")


@triton.jit
def double(source, result, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(result + at, 2 * tl.load(source + at, at < n), at < n)


def test_a_caller_that_cannot_fork_sends_its_closures_to_a_new_process(x, zygote, monkeypatch):
    monkeypatch.setattr(hosts, "_can_fork", lambda pair: False)
    if not x.is_cuda:
        monkeypatch.setattr(hosts, "_new_zygote", lambda device: zygote)
    monkeypatch.setitem(globals(), "BLOCK", 32)
    caller = os.getpid()

    class Double(torch.nn.Module):
        def forward(self, x):
            assert os.getpid() != caller and BLOCK == 32
            x, result = x.contiguous(), x.new_empty(x.shape)
            double[(triton.cdiv(x.numel(), BLOCK),)](x, result, x.numel(), BLOCK)
            return result

    found = run(Double(), lambda x: 2 * x, x, options={"isolate": True})
    assert found.passed and found.counts["inside"] and not found.notes, str(found)


def test_what_cannot_be_sent_runs_in_the_callers_process(x, monkeypatch):
    monkeypatch.setattr(hosts, "_can_fork", lambda pair: False)
    endless = (0 for _ in iter(int, 1))
    found = run(lambda x: x + next(endless), torch.clone, x, options={"isolate": True})
    assert found.passed and "caller's process" in found.notes[-1]


def test_a_reference_that_is_a_kernel_shows_gross_errors(x):
    def launch(x, short=0):
        x, result = x.contiguous(), x.new_zeros(x.shape)
        double[(triton.cdiv(x.numel(), 64),)](x, result, x.numel() - short, 64)
        return result

    same = run(launch, launch, x)
    assert same.passed and "no float64 form" in str(same)
    assert not run(lambda x: launch(x, short=x.shape[0] % 2 * 3), launch, x).passed
