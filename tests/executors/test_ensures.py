"""`ensures=` and `reference=None`, and kernels that draw random numbers."""

import random
import runpy

import pytest
import torch
import torch.nn.functional as F

import fuzzkern as fk
from fuzzkern.campaign.verification import gate_result
from fuzzkern.executors.reference_doubts import IS_RANDOM
from fuzzkern.harness.contract import contract_of, removed_check
from fuzzkern.model.verdict import Violation
from fuzzkern.report.caveats import caveats
from tests.support import broken, case_of, verdict_on, write_harness


def declare(kernel, reference=None, **options):
    usual = {"inputs": {"x": fk.tensor("N", range=(1, 9))}, "dims": {"N": (1, 64)}, "name": "k"}
    return fk.target(reference=reference, **usual | options)(kernel)


def messages(target, device="cpu", **fields):
    return [v.message for v in verdict_on(target, case_of(target, **fields), device).violations]


def test_each_false_property_is_a_violation_of_its_own(device):
    def keeps_its_length(out, N):
        assert len(out["y"]) == N + 1, "one is missing"

    properties = [lambda out, x: out["y"] >= x, lambda out: out["n"] == 3, keeps_its_length]
    target = declare(
        lambda x: {"y": torch.cat([x[:5], x[5:6] * 0, x[6:]]), "n": 3}, ensures=properties
    )
    first, second = messages(target, device)
    assert first == "ensures[0] is false for 1 of 64 elements, first at [5], where output['y'] is 0"
    assert second.startswith("keeps_its_length fails an assertion: one is missing")


def test_a_property_sees_an_inplace_input_before_and_after(device):
    def doubled(x, new_x):
        return new_x == 2 * x

    def found(factor):
        return broken(
            declare(lambda x: x.mul_(factor), ensures=doubled, inplace="x"), device=device
        )

    assert (found(2), found(3)) == ([], ["PRP-01:false"])


@pytest.mark.parametrize(
    ("ensures", "cause"),
    [
        (lambda out, y: True, "unknown name 'y'"),
        (lambda out, grad_x: True, "unknown name 'grad_x'"),
        (lambda x: True, "must name a result: out"),
        (3, "must be a function"),
        (lambda out: out[99] > 0, r"test_ensures.py:\d+: IndexError.*\(in ensures\)"),
        (lambda out: out.sum(), "must give a bool or a bool tensor, not torch.float32"),
    ],
)
def test_a_faulty_property_is_the_harness_s_mistake(ensures, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        broken(declare(lambda x: x * 2, ensures=ensures))


def test_a_property_outranks_a_reference_that_breaks_it(device):
    def verdict(kernel):
        target = declare(kernel, lambda x: x * 2, ensures=lambda out: out < 3)
        return verdict_on(target, device=device)

    (violation,) = verdict(lambda x: x * 2).violations
    assert violation.gate == "PRP-01" and "reference's result breaks it too" in violation.message
    kept = verdict(lambda x: (x * 2).clamp(max=2.5))
    assert (kept.outcome, kept.violations) == ("undecidable", ())
    assert "the reference's own result breaks ensures" in kept.remark


def test_a_property_that_holds_does_not_excuse_a_wrong_value(device):
    target = declare(lambda x: x * 3, lambda x: x * 2, ensures=lambda out: out > 0)
    assert broken(target, device=device) == ["CMP-01:value"]


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault, ctx.kept = fault, torch.rand_like(x) < 0.5
        return x * ctx.kept * 2

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fault == "unwritten":
            return torch.empty_like(gradient), None
        kept = torch.rand_like(gradient) < 0.5 if ctx.fault == "redraws" else ctx.kept
        return gradient * kept * 2, None


def same_mask(out, grad_out, grad_x):
    return grad_x == 2 * grad_out * (out != 0)


@pytest.mark.parametrize(
    ("fault", "gates"),
    [(None, []), ("redraws", ["PRP-01:false"]), ("unwritten", ["MEM-02:unwritten"])],
)
def test_a_dropout_s_backward_pass_is_checked_with_no_reference(fault, gates, device):
    target = declare(lambda x: Dropout.apply(x, fault), grad=["x"], ensures=same_mask)
    verdict = verdict_on(target, device=device)
    assert [f"{v.gate}:{v.kind}" for v in verdict.violations] == gates
    assert all(violation.backward for violation in verdict.violations)
    assert verdict.gradients == ("x",) and "values" not in verdict.exercised
    assert "properties" not in verdict_on(target, case_of(target, grad=()), device).exercised


def test_with_no_reference_the_other_tolerance_free_gates_apply(device):
    cache = {}

    def cached(x):
        return cache.setdefault(x.data_ptr(), (x, x * 2))[1].clone()

    assert broken(declare(cached), device=device) == ["ORD-02:stale"]
    assert broken(declare(lambda x: x.mul_(2)), device=device) == ["MEM-03:input"]
    assert broken(declare(lambda x: x * 2, out_dtype="float16"), device=device) == ["PRC-01:dtype"]
    assert broken(declare(lambda x: x.view(1, -1)), device=device) == []


def test_random_numbers_follow_the_case_s_seed_and_leave_the_caller_s_alone(device):
    drawn = []

    def kernel(x):
        drawn.append((float(torch.rand(())), float(torch.rand((), device=x.device))))
        return x * 2

    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device != "cpu" else [])]

    target, before = declare(kernel), states()
    for seed in (1, 2, 1):
        assert not messages(target, device, seed=seed)
    assert len(set(drawn)) == 2 < len(drawn) and drawn[0] == drawn[-1]
    assert all(map(torch.equal, states(), before))


def self_seeded(x):
    return (
        x * 2 * (torch.rand(x.shape, generator=torch.Generator().manual_seed(3)) < 0.999999).to(x)
    )


@pytest.mark.parametrize(
    "reference",
    [lambda x: F.dropout(x, 1e-9), self_seeded, lambda x: x * (random.random() < 2)],
)
def test_a_reference_with_other_random_numbers_is_never_the_ground_of_a_finding(reference, device):
    """Each of these gives the same result twice, as a dropout of one element mostly does."""
    verdict = verdict_on(declare(lambda x: x * 0, reference), device=device)
    assert (verdict.outcome, verdict.violations) == ("undecidable", ())
    assert verdict.remark == IS_RANDOM and "reference=None" in verdict.remark


def test_a_reference_that_shares_the_kernel_s_random_numbers_is_compared(device):
    def scaled(factor):
        return lambda x: x * factor * (torch.rand(x.shape, device=x.device) < 0.5)

    verdict = verdict_on(declare(scaled(2), scaled(2)), device=device)
    assert (verdict.outcome, verdict.violations) == ("judged", ())
    assert broken(declare(scaled(2.01), scaled(2)), device=device) == ["CMP-01:value"]


def test_random_numbers_that_a_reference_throws_away_excuse_nothing(device):
    def reference(x):
        layer = torch.nn.Linear(1, 1, bias=False).to(x)
        layer.weight.data.fill_(2)
        return layer(x[:, None])[:, 0]

    assert broken(declare(lambda x: x * 3, reference), device=device) == ["CMP-01:value"]


def test_a_result_that_follows_an_address_is_unrepeatable_and_not_stale(device):
    calls = {}

    def kernel(x):
        return x * (calls.setdefault(x.data_ptr(), (x, len(calls)))[1] % 5 != 1)

    assert broken(declare(kernel), device=device) == ["ORD-02:repeat"]


def test_removing_the_check_that_made_a_finding_is_noticed():
    def finite(out):
        return out.isfinite()

    full = contract_of(declare(lambda x: x, lambda x: x, ensures=finite))
    bare = contract_of(declare(lambda x: x))
    false, wrong = (
        Violation("PRP-01", "false", "", "", "finite"),
        Violation("CMP-01", "value", "", ""),
    )
    assert [removed_check(v, full) for v in (false, wrong)] == ["", ""]
    assert [removed_check(v, bare) for v in (false, wrong)] == [
        "the property finite",
        "a reference",
    ]
    assert not removed_check(Violation("MEM-02", "unwritten", "", ""), bare)


REDRAWN = """
class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * (torch.rand(x.shape) < 0.9)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (torch.rand(gradient.shape) < 0.9)

@fk.target(reference=None, inputs={"x": fk.tensor("N", range=(1, 2))}, dims={"N": (1, 64)},
           grad=["x"], ensures=lambda out, grad_out, grad_x, N: grad_x == grad_out * (out[:N] != 0))
def dropout(x):
    return Dropout.apply(x)
"""


def test_a_false_property_is_shrunk_and_exported_and_the_run_says_what_it_left_out(
    fuzz, cli, tmp_path
):
    harness = write_harness(tmp_path, REDRAWN)
    progress = fuzz(harness, workdir="work dir", cases=12, seed=1)
    (finding,), (statistics,) = progress.findings.values(), progress.targets
    assert (finding.gate, finding.violation.backward) == ("PRP-01", True)
    assert finding.case.dims["N"] <= 16
    statuses = {g: gate_result(g, statistics, []).status for g in ("CMP-02", "EXC-01", "MEM-03")}
    assert statuses == {"CMP-02": "not tested", "EXC-01": "not tested", "MEM-03": "pass"}
    assert "values were not tested, as there is no reference" in "".join(caveats(statistics))
    cli("export", finding.id)
    (script,) = (tmp_path / "work dir").glob("repro_*.py")
    with pytest.raises(AssertionError, match="PRP-01:false"):
        runpy.run_path(str(script))
