"""A quantiser may round a tie either way. Any other wrong code, or a wrong scale, is found."""

import pytest
import torch

import fuzzkern as fk
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.executors.saved_call import SavedCall, call_of
from tests.support import broken

# With the row's largest size, these make each scale below a power of two, and so exact ties.
UNITS = [0.5, 1.5, 2.5, -0.5, -2.5, 3.3, -1.7, 0.0, 6.49, 4.75, -5.5, 5.0, 1.0625, 1.1875, 2.25]


def up(values):
    return (values.double() + 0.5).floor().float()


def down(values):
    return -up(-values)


def beside_the_tie(values):
    return values.round() + 3 * (values == 2.5)


def one_code_off(values):
    return values.round() + (values.round() == 5)


def int8(x, rounded, error=1.0):
    scale = x.float().abs().amax(-1, keepdim=True) / 127 * error
    return rounded(x.float() / scale).clamp(-128, 127).to(torch.int8), scale


def fixed_int8(x, rounded, error=1.0):
    return rounded(x.float() * (4 * error)).clamp(-128, 127).to(torch.int8)


def packed_int4(x, rounded, error=1.0):
    codes = (rounded(x.float() * (4 * error)).clamp(-8, 7) + 8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def float8(x, rounded, error=1.0):
    scale = x.float().abs().amax(-1, keepdim=True) / 448 * error
    values = (x.float() / scale).clamp(-448, 448)
    if rounded is not torch.round:
        step = torch.exp2((torch.frexp(values).exponent - 4).clamp(min=-9).float())
        values = rounded(values / step) * step
    return values.to(torch.float8_e4m3fn), scale


def wrong_places(quantise, device, rounded, error=1.0):
    target = fk.target(
        reference=lambda x: quantise(x, torch.round),
        inputs={"x": fk.tensor("1 16")},
        name="quantiser",
    )(lambda x: quantise(x, rounded, error))
    x = torch.tensor([[*UNITS, 448 if quantise is float8 else 127]]) / 4
    device = "cuda:0" if device == "cuda" else device
    call = call_of(target, SavedCall({"x": x}), device)
    verdict = InProcessExecutor(target, device).run_call(call, after_history=False)
    assert verdict.outcome == "judged"
    return {violation.place for violation in verdict.violations}


@pytest.mark.parametrize("quantise", [int8, fixed_int8, packed_int4, float8])
@pytest.mark.parametrize("rounded", [up, down])
def test_either_neighbour_passes_at_a_tie(quantise, rounded, device):
    assert not wrong_places(quantise, device, rounded)


@pytest.mark.parametrize(
    ("quantise", "rounded"),
    [
        (int8, torch.trunc),
        (packed_int4, torch.trunc),
        (float8, torch.trunc),
        (fixed_int8, one_code_off),
        (fixed_int8, beside_the_tie),
    ],
)
def test_any_other_code_is_wrong(quantise, rounded, device):
    assert wrong_places(quantise, device, rounded) == {"output 0"}


def test_a_wrong_scale_is_found(device):
    assert "output 1" in wrong_places(float8, device, torch.round, error=1.001)


def test_a_float_result_keeps_the_reference_s_rule_for_ties(device):
    assert wrong_places(lambda x, rounded, error=1: rounded(x * 4), device, up) == {"output 0"}


@pytest.mark.parametrize(("factor", "gates"), [(1, []), (0, ["CMP-01:value"])])
def test_the_largest_float8_code_of_a_row_does_not_excuse_its_product(factor, gates):
    def product(x, w):
        codes, scale = float8(x, torch.round)
        return codes.float() @ w * scale

    inputs = {"x": fk.tensor("8 4", range=(1, 2)), "w": fk.tensor("4 2", range=(1, 2))}
    target = fk.target(reference=product, inputs=inputs, name="product")
    assert broken(target(lambda x, w: product(x, w) * factor)) == gates


@pytest.mark.parametrize(
    ("row", "picked", "is_wrong"),
    [
        ([0, -torch.inf, -torch.inf, -torch.inf], [0, 3], False),
        ([0, -torch.inf, -torch.inf, -torch.inf], [0, 1], False),
        ([0, -torch.inf, -torch.inf, -torch.inf], [1, 2], True),
        ([torch.nan, torch.nan, torch.nan, 0], [2, 1], False),
        ([torch.inf, torch.nan, 1, 0], [0, 1], True),
    ],
)
def test_top_k_may_break_a_tie_of_nans_or_infinities_either_way(row, picked, is_wrong):
    declare = fk.target(
        reference=lambda x: tuple(x.topk(2)), inputs={"x": fk.tensor("4")}, name="top_k"
    )
    target = declare(lambda x: (x.topk(2).values, torch.tensor(picked)))
    call = call_of(target, SavedCall({"x": torch.tensor(row)}), "cpu")
    verdict = InProcessExecutor(target, "cpu").run_call(call, after_history=False)
    assert [violation.place for violation in verdict.violations] == ["output 1"] * is_wrong


@pytest.mark.parametrize(("picked", "is_wrong"), [(1, False), (255, False), (0, True)])
def test_what_a_wide_tie_looks_up_may_come_from_its_first_or_last_element(picked, is_wrong):
    x, scales = torch.ones(256), torch.ones(256)
    x[0], scales[0], scales[picked] = 0, 100, 5 + 95 * is_wrong
    inputs = {"x": fk.tensor("256"), "scales": fk.tensor("256")}
    declare = fk.target(reference=lambda x, scales: scales[x.topk(1)[1]], inputs=inputs, name="t")
    target = declare(lambda x, scales: scales[[picked]])
    call = call_of(target, SavedCall({"x": x, "scales": scales}), "cpu")
    verdict = InProcessExecutor(target, "cpu").run_call(call, after_history=False)
    assert bool(verdict.violations) == is_wrong
