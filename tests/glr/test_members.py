"""Each member's operator against its own textbook reference, on whichever device there is."""

import math

import pytest
import torch

from benchmarks.glr_members import MEMBERS, differentiate, draw
from fuzzkern import glr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on NaN and Inf

SIZES = {"B": 2, "T": 19, "H": 2, "K": 5, "V": 3, "D": 35}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 8e-3}
each_member = pytest.mark.parametrize("name", [name for name in MEMBERS if name != "gdn2"])


def check(name, inputs, upstream, function=None, tolerance=None, **options):
    member = MEMBERS[name]
    got = differentiate(function or member.operator, inputs, upstream, **options)
    want = differentiate(member.reference, inputs, upstream, torch.float64, **options)
    for place, x in want.items():
        assert got[place].shape == x.shape, place
        assert (got[place] - x).norm() <= (tolerance or TOLERANCE[got["o"].dtype]) * x.norm(), place
    return got


def lru_case(device, dtype=torch.float32, sequences=None, **sizes):
    return draw(MEMBERS["rg_lru"], dtype, device, sequences, **SIZES | sizes)


@each_member
def test_a_batch_with_odd_strides(name, device):
    inputs, upstream = draw(MEMBERS[name], torch.float32, device, **SIZES)
    check(name, {key: x.mT.contiguous().mT for key, x in inputs.items()}, upstream)


@each_member
def test_packed_sequences_under_extreme_decay(name, device):
    inputs, upstream = draw(MEMBERS[name], torch.bfloat16, device, 4, **SIZES | {"B": 1, "H": 1})
    if "g" in inputs:
        inputs["g"][0, [3, 8, 9]] = -3e38
        inputs["g"][0, 11], inputs["g"][0, 12] = -math.inf, 0
    got = check(name, inputs, upstream, cu_seqlens=torch.tensor([0, 1, 1, 18, 19], device=device))
    assert (got["o"].dtype, got["final_state"].dtype) == (torch.bfloat16, torch.float32)


@each_member
def test_no_tokens_leave_the_state_as_it_is(name, device):
    inputs, upstream = draw(MEMBERS[name], torch.float16, device, **SIZES | {"T": 0})
    got = check(name, inputs, upstream)
    assert torch.equal(got["final_state"], inputs["initial_state"])


@each_member
def test_the_fused_reference_is_the_reference(name, device):
    inputs, upstream = draw(MEMBERS[name], torch.float64, device, **SIZES | {"T": 4})
    inputs["initial_state"] = inputs["initial_state"].double()
    check(name, inputs, upstream, MEMBERS[name].fused, 1e-13)


@pytest.mark.parametrize(
    ("name", "second"),
    [("linear_attention", 10), ("ssd", 6), ("gla", 6), ("gated_delta", 3), ("kda", 3)],
)
def test_the_references_on_a_worked_example(name, second):
    """8 is written, halved if there is decay, and joined by 2, or half replaced by it."""
    values = {"q": [1, 1], "k": [1, 1], "v": [8, 2], "g": [0, -math.log(2)], "beta": [1, 0.5]}
    inputs = {
        key: torch.tensor(values[key], dtype=torch.float64).view(1, 2, *[1] * len(axes))
        for key, axes in MEMBERS[name].inputs.items()
    }
    o, final = MEMBERS[name].reference(**inputs)
    assert o.flatten().tolist() == pytest.approx([8, second])
    assert final.item() == pytest.approx(second)


def test_the_gradient_of_beta_is_rounded_once(device):
    inputs, upstream = draw(MEMBERS["kda"], torch.bfloat16, device, **SIZES | {"B": 1})
    narrow = differentiate(glr.kda, inputs, upstream)["dbeta"]
    wide = differentiate(glr.kda, inputs | {"beta": inputs["beta"].float()}, upstream)["dbeta"]
    assert torch.equal(narrow, wide.bfloat16())


@pytest.mark.parametrize(
    ("name", "key", "change", "error", "message"),
    [
        ("ssd", "g", lambda x: x[..., None].expand(*x.shape, 5), ValueError, r"\[B, T, H\]"),
        ("gla", "g", lambda x: x[..., 0], ValueError, r"g must have shape \[B, T, H, K\]"),
        ("gla", "g", lambda x: None, TypeError, "g must be .* not NoneType"),
        ("kda", "beta", lambda x: x[..., None], ValueError, "beta must have shape"),
        ("gated_delta", "beta", torch.Tensor.double, TypeError, "beta must be .*float64"),
        ("kda", "beta", lambda x: x.to("meta"), ValueError, "beta is on meta"),
        ("linear_attention", "k", lambda x: x[0], ValueError, "4 dimensions"),
        ("rg_lru", "x", lambda x: x[0], ValueError, r"x must have shape \[B, T, D\]"),
        ("rg_lru", "i", lambda x: x[:1], ValueError, "i must have shape"),
        ("rg_lru", "g", torch.Tensor.double, TypeError, "g must be float32"),
        ("rg_lru", "initial_state", lambda x: x.to("meta"), ValueError, "is on meta"),
        ("rg_lru", "cu_seqlens", lambda x: torch.tensor([0, 19]), ValueError, "B must be 1"),
    ],
)
def test_a_bad_argument_is_named(name, key, change, error, message, device):
    inputs, _ = draw(MEMBERS[name], torch.float32, device, **SIZES)
    with pytest.raises(error, match=message):
        MEMBERS[name].operator(**inputs | {key: change(inputs.get(key))})


def test_rg_lru_on_a_worked_example(device):
    x, i, a = torch.tensor([[10, 7, 4], [0.5, 1, 0.25], [0.6, 1, 0]], device=device)[..., None]
    initial = torch.full((1, 1), 5.0, device=device)
    for function in (glr.rg_lru, glr.textbook.rg_lru):
        h, _ = function(x[None], i[None], a.log()[None], initial_state=initial)
        assert h.flatten().tolist() == pytest.approx([0.6 * 5 + 0.8 * 5, 7, 1])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_rg_lru_across_chunks_and_repeats(dtype, device):
    case = lru_case(device, dtype, T=97)
    first, second = check("rg_lru", *case), differentiate(glr.rg_lru, *case)
    assert all(torch.equal(x, second[place]) for place, x in first.items())
    assert torch.equal(first["o"][:, -1], first["final_state"].to(dtype))


@pytest.mark.parametrize("g", [-1e-3, -1e-7, -1e-12, -1e-30, -1e-42])
def test_rg_lru_lets_its_input_in_under_the_weakest_decay(g, device):
    inputs, upstream = lru_case(device, B=1, T=5)
    inputs["g"].fill_(g)
    inputs["initial_state"].zero_()
    assert check("rg_lru", inputs, upstream)["o"].all()


def test_rg_lru_adds_up_decays_that_float32_rounds_to_1(device):
    x, g = torch.zeros(1, 2048, 1, device=device), torch.full((1, 2048, 1), -2e-8, device=device)
    _, final = glr.rg_lru(x, x, g, initial_state=torch.ones(1, 1, device=device))
    assert 1 - final.item() == pytest.approx(2048 * 2e-8, rel=0.25)


@pytest.mark.parametrize(
    ("g", "slope"), [(0.0, -2000), (-1e-8, -2000), (-1e-6, -(2e-6**-0.5)), (-math.inf, 0)]
)
def test_rg_lru_clips_the_derivative_only_next_to_a_decay_of_1(g, slope, device):
    one = torch.ones(1, 1, 1, device=device)
    for function in (glr.rg_lru, glr.textbook.rg_lru):
        leaf = (one * g).requires_grad_()
        function(one, one, leaf)[0].backward()
        assert leaf.grad.item() == pytest.approx(slope, rel=1e-4)


def test_rg_lru_keeps_a_nan_from_earlier_tokens_and_other_sequences(device):
    inputs, upstream = lru_case(device, sequences=3, B=1)
    inputs["x"][0, 7, 0] = inputs["g"][0, 5, 1] = math.nan
    bounds = torch.tensor([0, 5, 11, 19], device=device)
    got = differentiate(glr.rg_lru, inputs, upstream, cu_seqlens=bounds)
    want = differentiate(glr.textbook.rg_lru, inputs, upstream, cu_seqlens=bounds)
    assert got["o"].isnan().sum() == 4 + 6
    assert all(torch.equal(got[place].isnan(), x.isnan()) for place, x in want.items())
