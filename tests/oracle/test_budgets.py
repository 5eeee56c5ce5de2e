import pytest
import torch
import torch.nn.functional as F

import fuzzkern as fk
from fuzzkern.model.case import Mark, Recipe, Values
from fuzzkern.model.executor import Effort, When
from fuzzkern.oracle import budget_estimator
from tests.support import broken, case_of, verdict_on


def on_rows(kernel, reference, n=4096, **options):
    inputs, dims = {"x": fk.tensor("M N")}, {"M": [4], "N": [n]}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t", **options)(kernel)


def with_values(target, dtype="float32", **values):
    return case_of(target, dtype=dtype, tensors={"x": Recipe(values=Values(**values))})


def row_sum(x):
    return x.sum(-1)


def test_a_small_error_hides_in_a_dense_sum_and_shows_in_a_sparse_one():
    target = on_rows(lambda x: x.sum(-1) * 1.0001, row_sum)
    assert broken(target, with_values(target)) == []
    assert broken(target, with_values(target, pattern="onehot")) == ["CMP-01:value"]


def test_small_outputs_are_judged_as_strictly_as_large_ones():
    target = on_rows(lambda x: x * 1.00001, lambda x: x * 1, n=8)
    assert broken(target, with_values(target, scale=2.0**-60)) == ["CMP-01:value"]


def test_the_references_overflow_is_undecidable_and_the_kernels_own_is_not():
    def kernel(x):
        return x.square().sum(-1).sqrt()

    naive, scaled = (
        on_rows(kernel, kernel, n=8),
        on_rows(lambda x: (x * x) / x, lambda x: x * 1, n=8),
    )
    assert verdict_on(naive, with_values(naive, scale=1e25)).outcome == "undecidable"
    assert broken(scaled, with_values(scaled, scale=1e25)) == ["EXC-01:minted"]


def test_declared_precision_widens_the_budget():
    def kernel(x):
        return x.bfloat16().float() @ x.bfloat16().float().T

    for precision, expected in ((None, ["CMP-01:value"]), ("bfloat16", [])):
        assert broken(on_rows(kernel, lambda x: x @ x.T, n=8, precision=precision)) == expected


def test_a_witness_accounts_for_its_algorithm_but_must_equal_the_reference():
    def one_pass(x):
        return x.square().mean(-1) - x.mean(-1).square()

    def target(witness):
        return on_rows(one_pass, lambda x: x.var(-1, correction=0), n=8, witness=witness)

    case = with_values(target(None), shift=1e3)
    assert broken(target(None), case) == ["CMP-01:value"]
    assert broken(target(one_pass), case) == []
    with pytest.raises(fk.HarnessError, match="witness must equal the reference"):
        broken(target(lambda x: 1.5 * one_pass(x)), with_values(target(None), shift=10.0))


@pytest.mark.parametrize(("factor", "lenient", "strict"), [(1 + 2e-5, 0, 1), (1.001, 1, 1)])
def test_a_lenient_search_passes_only_what_is_roughly_right(factor, lenient, strict):
    target = on_rows(lambda x: x * factor, lambda x: x * 1, n=8)
    verdicts = [
        verdict_on(target, effort=Effort.SEARCH, witnesses=when)
        for when in (When.NEVER, When.ALWAYS)
    ]
    assert [len(verdict.violations) for verdict in verdicts] == [lenient, strict]
    assert bool(verdicts[0].witnesses) == bool(lenient)


def test_a_search_gives_up_on_slow_witnesses_without_losing_a_failure(monkeypatch):
    monkeypatch.setattr(budget_estimator, "_WITNESS_ALLOWANCE", 0)
    monkeypatch.setattr(budget_estimator, "_REFERENCES_A_ROUND", 0)

    def outcome(factor, final):
        target = on_rows(lambda x: x * factor, lambda x: x * 1, n=8, witness=lambda x: 1 * x)
        verdict = verdict_on(target, effort=Effort.CONFIRM if final else Effort.SEARCH)
        return len(verdict.violations), verdict.witnesses

    assert outcome(1 + 2e-5, final=False) == (0, 0)
    assert outcome(1.001, final=False) == (1, 8)
    assert outcome(1 + 2e-5, final=True) == (1, 32)


@pytest.mark.parametrize(("dtype", "upstream"), [("bfloat16", 1.0), ("float16", 60_000.0)])
def test_autograd_rounds_each_gradient_of_a_tensor_passed_twice(dtype, upstream):
    def target(factor):
        return fk.target(
            reference=lambda a, b: a * 1.37 - b * 1.21,
            inputs={"a": fk.tensor("64"), "b": fk.tensor("64")},
            grad=["a", "b"],
            name="t",
        )(lambda a, b: (a.float() * factor - b.float() * 1.21).to(a.dtype))

    twice = {"same": {"b": "a"}, "dtype": dtype}
    case = case_of(target(1.37), upstream=(Recipe(values=Values(scale=upstream)),), **twice)
    assert broken(target(1.37), case) == []
    assert "CMP-02:value" in broken(target(1.6), case)


def test_any_subgradient_is_right_at_a_tie():
    target = on_rows(lambda x: x.max(-1).values, lambda x: x.amax(-1), n=100, grad=["x"])
    assert broken(target, with_values(target, pattern="constant")) == []


def test_a_threshold_may_be_held_in_float32():
    def step(x):
        return (x > 0.1).to(x.dtype)

    target = on_rows(step, step, n=8)
    assert broken(target, with_values(target, marks=(Mark("0.1"),))) == []


OPERATORS = {
    "conv": lambda x: F.conv1d(x[None], x[None, :, :5]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "group_norm": lambda x: F.group_norm(x[None], 2),
    "gelu": F.gelu,
    "cumprod": lambda x: x.cumprod(-1),
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "fft": lambda x: torch.view_as_real(torch.fft.rfft(x)),
    "in_place": lambda x: x.clone().mul_(x).add_(x).cumsum_(-1),
    "std": lambda x: x.std(-1),
    "pool": lambda x: F.avg_pool1d(x, 7),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_gets_a_budget_that_is_neither_empty_nor_boundless(name):
    operator = OPERATORS[name]
    right = on_rows(operator, operator, n=48, grad=["x"])
    for values in ({}, {"shift": 3.0}, {"pattern": "wide"}, {"pattern": "cancel", "scale": 2.0}):
        assert broken(right, with_values(right, **values)) == []
    assert broken(on_rows(lambda x: operator(x) * 1.01, operator, n=48)) == ["CMP-01:value"]


@pytest.mark.parametrize(("bits", "gates"), [(13, []), (18, ["CMP-01:value"])])
def test_tf32_may_carry_any_of_many_sums_across_a_relu_and_fewer_bits_may_not(bits, gates):
    def cut(x):
        return (x.view(torch.int32) & -(1 << bits)).view(torch.float32)

    @fk.target(
        reference=lambda a, b: (a @ b).relu(),
        inputs={"a": fk.tensor("512 32"), "b": fk.tensor("32 1024")},
        precision="tf32",
    )
    def product(a, b):
        return (cut(a) @ cut(b)).relu()

    assert broken(product) == gates


def test_a_tf32_product_may_cross_a_relu_that_follows_a_scale_and_a_shift():
    def reference(x, w, scale):
        return ((x @ w / 8 + 16) * scale - 16 * scale).relu()

    def kernel(x, w, scale):
        x, w = ((each.view(torch.int32) & -(2**13)).view(torch.float32) for each in (x, w))
        return reference(x, w, scale)

    inputs = {"x": fk.tensor("M K"), "w": fk.tensor("K M"), "scale": fk.tensor("M")}
    dims = {"M": [256], "K": [64]}
    target = fk.target(reference=reference, inputs=inputs, dims=dims, precision="tf32")(kernel)
    assert verdict_on(target, case_of(target), effort=Effort.SEARCH).violations == ()


def saturating_layers(rounded):
    def layers(x):
        for weight in torch.randn(6, 64, 64, generator=torch.Generator().manual_seed(0)):
            x = (rounded(x) @ rounded((4 * weight).to(x))).tanh()
        return x

    return layers


def test_chaos_is_undecidable_but_excuses_no_wider_error():
    def tf32(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    def on_layers(kernel):
        inputs, reference = {"x": fk.tensor("256 64")}, saturating_layers(lambda x: x)
        return fk.target(reference=reference, inputs=inputs, precision="tf32", name="t")(kernel)

    sound = on_layers(saturating_layers(tf32))
    verdict = verdict_on(sound, case_of(sound))
    assert not verdict.violations and "at random" in verdict.note
    wrong = on_layers(lambda x: saturating_layers(tf32)(x) * 0.9)
    assert broken(wrong, case_of(wrong)) == ["CMP-01:value"]
