"""The screen runs exactly the cases that it names, and passes none that a search would report."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import fuzzkern as fk
from benchmarks.throughput_targets import softmax as triton_softmax
from fuzzkern.model.case import Case, Layout, Recipe, Values
from fuzzkern.model.screen_mode import ScreenMode
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.reference.expected import run_reference
from tests.screen.support import frame_of, indexed, leniently, screened
from tests.support import case_of

DIMS = {"dims": {"M": (1, 8), "N": (1, 64)}, "nominal": {"M": 3, "N": 20}}


def double(x):
    return (x.double() * 2).to(x.dtype)


def target_of(kernel, reference=lambda x: x * 2, inputs=None, **options):
    inputs = inputs or {"x": fk.tensor("M N")}
    return fk.target(reference=reference, inputs=inputs, name="t", **DIMS, **options)(kernel)


def past_the_middle(N):
    return torch.arange(N) > N // 2


INPUTS = {
    "plain": fk.tensor("M N"),
    "no axes": fk.tensor(""),
    "three axes": fk.tensor("M 2 N", "bfloat16"),
    "range": fk.tensor("M N", "float16", range=(0.25, 7)),
    "special": fk.tensor("M N", range=(None, 0), special=["-inf"]),
    "transform": fk.tensor("M N", transform=lambda x: x / x.norm(dim=-1, keepdim=True)),
    "dead": fk.tensor("M N", dead=past_the_middle),
    "float8": fk.tensor("M N", "float8_e4m3fn"),
    "float64": fk.tensor("N", "float64"),
}


@pytest.mark.parametrize("name", INPUTS)
def test_a_variant_is_rebuilt_bit_for_bit_from_its_json(name, device):
    inputs = {"x": INPUTS[name], "y": fk.tensor("M N")}
    target = target_of(lambda x, y: y * 2, lambda y: y * 2, inputs, grad=["y"])
    case = case_of(target, grad=("y",), seed=5, garbage={"x": "nan"} if name == "dead" else {})
    with frame_of(target, case.with_layout("y", Layout(order=(1,))), device) as frame:
        assert set(frame.shapes) == {"x", "y", "upstream.0"}
        results = screened(frame, target, 128)
        assert len({variant.dumps() for variant, _ in results}) == 128
        for row, (variant, _) in enumerate(results, 1):
            call = build_call(target, Case.loads(variant.dumps()), indexed(device))
            run_reference(target, call, 1e9)
            built = dict(call.operands()) | {"upstream.0": call.gradients[0]}
            for tensor, bank in frame.banks.items():
                assert torch.equal(bits(built[tensor].values), bits(bank.rows[row])), variant


def test_variants_have_every_pattern_and_special_value(device):
    target = target_of(double)
    with frame_of(target, case_of(target), device) as frame:
        cases = [case for seed in range(4) for case, _ in screened(frame, target, 256, seed)]
    values = [case.tensors["x"].values for case in cases]
    assert len({each.pattern for each in values}) == 9
    assert {"nan", "inf", "-inf", "0.0"} <= {mark.value for each in values for mark in each.marks}
    assert min(abs(each.scale) for each in values) < 1e-6 < 1e6 < max(v.scale for v in values)


def test_a_tensor_that_another_input_reads_keeps_its_values(device):
    inputs = {"x": fk.tensor("M N"), "y": fk.tensor("M N"), "top": fk.derived(lambda y: y.max())}
    target = target_of(lambda x, y, top: double(x), lambda x: x * 2, inputs)
    with frame_of(target, case_of(target), device) as frame:
        assert set(frame.shapes) == {"x"}


class DropsLargeGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return torch.where(gradient.abs() > 50, 0, gradient * 2)


def raises_on_zero(x):
    assert not (x == 0).any()
    return x * 2


def updates_wrongly(x):
    x.copy_(x.clamp(-50, 50) * 2)


def updates(x):
    x.mul_(2)


def masked(x):
    return fk.masked(x * 2, torch.arange(x.shape[1], device=x.device) < 9)


FAULTY = {
    "saturates": target_of(lambda x: x.clamp(-50, 50) * 2),
    "loses NaN": target_of(lambda x: torch.where(x.isnan(), 0, x * 2)),
    "overwrites its input": target_of(lambda x: (x * 2, x.masked_fill_(x.isinf(), 0))[0]),
    "raises": target_of(raises_on_zero),
    "gradient": target_of(lambda x: DropsLargeGradients.apply(x), grad=["x"]),
    "in place": target_of(updates_wrongly, updates, inplace=["x"]),
    "masked": target_of(lambda x: x.clamp(-50, 50).tril(8) * 2 + 0, masked),
    "widened": target_of(lambda x: x.clamp(-50, 50) * 2, lambda x: x.half().float() * 2),
    "integers": target_of(lambda x: (x >= 0).sum(-1), lambda x: (x > 0).sum(-1)),
    "waived": target_of(
        lambda x: x.clamp(-50, 50) * 2 + 0 * x.sum(), waive={"EXC-01:spread": "it sums"}
    ),
}


@pytest.mark.parametrize(
    "mode", [ScreenMode.BATCH, pytest.param(ScreenMode.GRAPH, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", FAULTY)
def test_it_hands_on_every_variant_that_fails_alone(name, mode, device):
    target = FAULTY[name]
    case = case_of(target, grad=target.domain.grad)
    if name == "widened":  # So that the reference's cast changes nothing in the structure.
        case = case.with_values("x", Values("integers"))
    with frame_of(target, case, device, mode) as frame:
        results = screened(frame, target, 96)
    passed = [case for case, reading in results if reading.over_rough <= 1]
    assert len(passed) > 20
    assert [case for case in passed if leniently(target, case, device).violations] == []
    handed_on = (case for case, reading in results if reading.over_rough > 1)
    assert any(leniently(target, case, device).violations for case in handed_on)


def test_it_passes_a_spread_of_nan_only_where_that_is_waived(device):
    def passed_with_nan(**options):
        target = target_of(lambda x: x * 2 + torch.where(x.isnan(), x, 0).sum(), **options)
        with frame_of(target, case_of(target), device) as frame:
            results = screened(frame, target, 256)
        one_nan = (
            r
            for case, r in results
            if build_call(target, case, "cpu").arguments["x"].values.isnan().sum() == 1
        )
        return {reading.over_rough <= 1 for reading in one_nan}

    assert passed_with_nan() == {False}
    assert passed_with_nan(waive={"EXC-01:spread": "it sums"}) == {True}


def test_a_write_past_an_input_hands_on_the_whole_batch(device):
    def kernel(x):
        x.as_strided((1,), (1,), x.numel()).masked_fill_(x.isinf().any(), 0)
        return x * 2

    target = target_of(kernel)
    with frame_of(target, case_of(target), device) as frame:
        assert all(reading.over_rough > 1 for _, reading in screened(frame, target, 128))


def test_random_kernels_get_the_references_numbers(device):
    def dropout(x):
        return torch.where(torch.rand(x.shape, device=x.device) < 0.5, x, 0)

    target = target_of(dropout, dropout)
    with frame_of(target, case_of(target), device) as frame:
        assert all(reading.over_rounding == 0 for _, reading in screened(frame, target))


def test_far_and_broadcast_tensors_are_left_to_single_cases():
    target = target_of(double)
    for layout in (Layout(far=1), Layout(broadcast=(1,))):
        case = replace(case_of(target), tensors={"x": Recipe(layout)})
        with frame_of(target, case, "cpu") as frame:
            assert frame is None


def test_with_no_memory_for_a_frame_there_are_no_variants(monkeypatch):
    target = target_of(double)
    monkeypatch.setattr("fuzzkern.screen.executor.Bank", Mock(side_effect=MemoryError))
    with frame_of(target, case_of(target), "cpu") as frame:
        assert frame is None


@pytest.mark.gpu
def test_a_triton_kernel_is_replayed_from_a_graph_unless_its_launcher_reads_values():
    def reading_values(x):
        x.sum().item()
        return triton_softmax(x)

    reads = replace(triton_softmax, kernel=reading_values)
    for target, is_captured in ((triton_softmax, True), (reads, False), (triton_softmax, True)):
        with frame_of(target, case_of(target), "cuda") as frame:
            for seed in range(2):
                results = screened(frame, target, 128, seed)
                assert sum(reading.over_rough <= 1 for _, reading in results) > 120
            assert (frame.kernel.is_captured, frame.reference.is_captured) == (is_captured, True)
