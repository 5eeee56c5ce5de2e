"""Correct kernels that reach a value by another route than the reference, and wrong ones beside."""

import pytest
import torch
import torch.nn.functional as F

import fuzzkern as fk
from fuzzkern.model.case import Mark, Recipe, Values
from fuzzkern.oracle import budget_estimator
from tests.quality.controls._flash import FlashAttention, scores
from tests.support import broken, case_of


def by_hand(q, k, v):
    weights = (scores(q, k) - scores(q, k).amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


ATTENTIONS = {
    "softmax": lambda q, k, v: scores(q, k).softmax(-1) @ v,
    "sdpa": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "by hand": by_hand,
}


def attention(kernel, reference):
    inputs = {name: fk.tensor("H T D") for name in "qkv"}
    dims = {"H": [64], "T": [3], "D": [32]}
    return fk.target(reference=reference, inputs=inputs, dims=dims, grad=[*"qkv"], name="t")(kernel)


def with_values(target, dtype="float32", **values):
    case = case_of(target, dtype=dtype)
    recipes = {name: Recipe(values=Values(**fields)) for name, fields in values.items()}
    return case_of(target, dtype=dtype, tensors={**case.tensors, **recipes})


def scaling_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


@pytest.mark.parametrize("reference", ATTENTIONS)
@pytest.mark.parametrize(
    ("dtype", "values"),
    [("float32", {"q": {"scale": 64.0}}), ("bfloat16", {"k": {"shift": 16.0}})],
    ids=["peaked", "narrow output"],
)
def test_flash_attentions_backward_passes(monkeypatch, reference, dtype, values):
    target = attention(lambda q, k, v: FlashAttention.apply(q, k, v), ATTENTIONS[reference])
    case = with_values(target, dtype, **values)
    assert broken(target, case) == []
    monkeypatch.setattr(budget_estimator, "RECOMPUTING", ())
    assert "CMP-02:value" in broken(target, case)


@pytest.mark.parametrize("reference", ATTENTIONS)
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.0002), ("float16", 1.2)])
def test_a_small_error_in_it_is_still_found(reference, dtype, factor):
    def kernel(q, k, v):
        return FlashAttention.apply(scaling_gradient(q, factor), k, v)

    target = attention(kernel, ATTENTIONS[reference])
    assert broken(target, with_values(target, dtype)) == ["CMP-02:value"]


def test_one_large_value_may_spoil_the_gradient_of_every_key_through_the_saved_output():
    target = attention(lambda q, k, v: FlashAttention.apply(q, k, v), ATTENTIONS["sdpa"])
    last_token = Recipe(values=Values(marks=(Mark("-1000.0", (None, (-1, 1))),)))
    tensors = {**case_of(target).tensors, "v": last_token}
    case = case_of(
        target, {"H": 2, "T": 2, "D": 7}, dtype="bfloat16", tensors=tensors, seed=9023274
    )
    assert broken(target, case) == []


def test_doubt_does_not_compound_along_a_recurrence():
    def delta_rule(k, v):
        state = torch.zeros_like(k[0])
        for key, value in zip(F.normalize(k, dim=-1), v, strict=True):
            state = state + key * (value - (key * state).sum())
        return state

    def target(factor):
        inputs, dims = {"k": fk.tensor("T K"), "v": fk.tensor("T")}, {"T": [48], "K": [32]}
        declare = fk.target(reference=delta_rule, inputs=inputs, dims=dims, grad=["v"], name="t")
        return declare(lambda k, v: delta_rule(k, scaling_gradient(v, factor)))

    assert broken(target(1)) == []
    assert broken(target(1.0005)) == ["CMP-02:value"]


def on_rows(kernel, reference, **scalars):
    inputs, dims = {"x": fk.tensor("M N"), **scalars}, {"M": [256], "N": [4]}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t")(kernel)


def test_a_log_sum_exp_may_be_one_number_but_a_peaked_row_stays_sharp():
    def target(error):
        return on_rows(lambda x: x - x.logsumexp(-1, True) + error, lambda x: x.log_softmax(-1))

    assert broken(target(0), with_values(target(0), x={"scale": 8.0, "shift": 300.0})) == []
    assert broken(target(1e-3), with_values(target(0), x={"scale": 1e6})) == ["CMP-01:value"]


@pytest.mark.parametrize(("beta", "expected"), [(0.999, []), (1 - 1e-7, ["CMP-01:value"])])
def test_a_scalar_may_be_held_in_float32_unless_that_loses_the_result(beta, expected):
    def kernel(x, beta):
        return x * (1 - torch.tensor(beta))

    target = on_rows(kernel, lambda x, beta: x * (1 - beta), beta=fk.choice(beta))
    assert broken(target) == expected


@pytest.mark.parametrize("zero_point", [0, 3])
@pytest.mark.parametrize("scale", [0.25, 0.3])
def test_a_quantiser_may_round_ties_up_whether_or_not_the_scaling_is_exact(zero_point, scale):
    def quantiser(rounding):
        return lambda x: (rounding(x / scale) + zero_point).clamp(-128, 127).to(torch.int8)

    target = on_rows(quantiser(lambda x: (x + 0.5).floor()), quantiser(torch.round))
    assert broken(target, with_values(target, x={"bits": 3})) == []


def test_a_zero_point_hides_no_wrong_integer():
    def quantiser(rounding):
        return lambda x: (rounding(x.abs() / 0.3).t() + 3.0).flip(0).to(torch.uint8)

    assert broken(on_rows(quantiser(torch.round), quantiser(torch.round))) == []
    assert broken(on_rows(quantiser(torch.floor), quantiser(torch.round))) == ["CMP-01:value"]


@pytest.mark.parametrize(("error", "expected"), [(0, []), (1e-4, ["CMP-01:value"])])
def test_a_zero_point_may_be_folded_into_a_bias(error, expected):
    def kernel(x, q):
        return (q + 200) * x - 202 * x * (1 + error)

    def reference(x, q):
        return ((q + 200) - 202).to(x.dtype) * x

    assert broken(on_rows(kernel, reference, q=fk.indices("M N", below=4))) == expected


def test_logaddexp_errs_as_logsumexp_does():
    def kernel(x):
        return ((x - 0.7).exp() + (-x - 0.7).exp()).log()

    target = on_rows(kernel, lambda x: torch.logaddexp(x - 0.7, -x - 0.7))
    assert broken(target, with_values(target, x={"scale": 0.1})) == []


def test_an_operand_may_overflow_its_declared_format_but_an_accumulator_may_not():
    def target(kernel, reference):
        inputs = {"x": fk.tensor("8 8")}
        return fk.target(reference=reference, inputs=inputs, precision="dtype", name="t")(kernel)

    def squared_first(x):
        return x.square() @ (x / 2**14)

    def summed_first(x):
        return (x @ x) / 2**14

    for function, expected in ((squared_first, []), (summed_first, ["EXC-01:minted"])):
        made = target(function, function)
        assert broken(made, with_values(made, "float16", x={"scale": 200.0})) == expected


def test_two_ties_may_fall_different_ways(monkeypatch):
    def reference(x):
        scale = 2 * x.abs() / 255
        return ((x / scale).round() - (x / scale).round()).clamp(min=0).to(torch.int8)

    target = on_rows(lambda x: torch.ones_like(x, dtype=torch.int8), reference)
    assert broken(target) == []
    monkeypatch.setattr(budget_estimator, "_TIE_WITNESSES", 0)
    assert broken(target) == ["CMP-01:value"]
