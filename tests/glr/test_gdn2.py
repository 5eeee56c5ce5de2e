"""The kernels and the witness against the float64 recurrence, on whichever device there is."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuzzkern.glr import gdn2, reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on NaN and Inf

INPUTS = ("q", "k", "v", "g", "b", "w", "initial_state")
GATES = ("g", "b", "w")
UPSTREAM = ("do", "d_final")
# Relative norms. The half types lose their own rounding, and on a GPU that of tf32 dots.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 5e-3}
SHAPES = [
    (1, 1, 1, 1, 1),
    (1, 16, 1, 16, 16),
    (1, 40, 1, 16, 16),
    (2, 17, 2, 5, 3),
    (1, 49, 1, 33, 7),
    (2, 129, 1, 8, 40),
    (1, 20, 1, 65, 4),
    (1, 70, 1, 128, 128),
]


def draw(shape, device, dtype=torch.float32):
    B, T, H, K, V = shape
    rng = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=rng)

    tokens = {
        "q": F.normalize(normal(B, T, H, K), dim=-1),
        "k": F.normalize(normal(B, T, H, K), dim=-1),
        "v": normal(B, T, H, V),
        "g": -normal(B, T, H, K).abs() / 32,
        "b": normal(B, T, H, K).sigmoid(),
        "w": normal(B, T, H, V).sigmoid(),
        "do": normal(B, T, H, V),
    }
    states = {"initial_state": normal(B, H, K, V), "d_final": normal(B, H, K, V)}
    case = {name: x.to(dtype) for name, x in tokens.items()} | states
    return {name: x.to(device) for name, x in case.items()}


def run(function, case, grad=INPUTS):
    """Both outputs and the gradients, by name. An absent upstream gradient is not passed."""
    inputs = {n: case[n].detach().requires_grad_(n in grad) for n in INPUTS if n in case}
    absent = dict.fromkeys(GATES)
    outputs = function(**absent | inputs, cu_seqlens=case.get("cu_seqlens"))
    used = [(y, case[n]) for y, n in zip(outputs, UPSTREAM, strict=True) if n in case]
    wanted = {f"d{name}": x for name, x in inputs.items() if name in grad}
    ys, dys = zip(*used, strict=True)
    gradients = torch.autograd.grad(ys, list(wanted.values()), dys, materialize_grads=True)
    return dict(zip(("o", "final", *wanted), (*outputs, *gradients), strict=True))


def in_float64(function, case, grad=INPUTS):
    doubled = {name: x.double() for name, x in case.items() if x.is_floating_point()}
    return run(function, case | doubled, grad)


def assert_near(actual, expected, tolerance):
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        assert (actual[name] - value).norm() <= tolerance * value.norm(), name


def check(case, grad=INPUTS):
    actual = run(gdn2, case, grad)
    assert_near(actual, in_float64(reference.recurrent, case, grad), TOLERANCE[case["v"].dtype])
    return actual


def assert_identical(first, second):
    for name, value in first.items():
        assert torch.equal(second[name], value), name


def test_the_reference_on_a_worked_example():
    def tokens(*values):
        return torch.tensor(values).view(1, 2, 1, 1)

    q, k, v = tokens(1.0, -1.0), tokens(1.0, 1.0), tokens(8.0, 2.0)
    g, b, w = tokens(0.0, -math.log(2)), tokens(1.0, 0.25), tokens(0.5, 1.0)
    o, final = reference.recurrent(q, k, v, g, b, w, scale=2.0)
    # The state is 4, decays to 2, loses a quarter of that and gains 2.
    assert o.flatten().tolist() == pytest.approx([8.0, -7.0])
    assert final.item() == pytest.approx(3.5)


@pytest.mark.parametrize("strength", [1, 1e3, 1e6])
@pytest.mark.parametrize("shape", [*SHAPES, (0, 5, 1, 3, 2), (2, 0, 1, 3, 2)], ids=str)
def test_the_witness_equals_the_reference(shape, strength, device):
    case = draw(shape, device)
    case["g"] *= strength
    assert_near(in_float64(reference.chunked, case), in_float64(reference.recurrent, case), 1e-12)


@pytest.mark.parametrize("shape", [*SHAPES, (0, 5, 1, 3, 2), (2, 0, 1, 3, 2)], ids=str)
def test_shapes(shape, device):
    check(draw(shape, device))


@pytest.mark.parametrize("length", [20, 70])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype, length, device):
    actual = check(draw((1, length, 1, 24, 20), device, dtype))
    assert actual["o"].dtype == actual["dg"].dtype == dtype
    assert actual["final"].dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_a_training_size(dtype, device):
    check(draw((1, 2048, 2, 128, 128), device, dtype))


def test_tf32_products_do_not_shrink_the_results(device):
    case = draw((1, 48, 1, 32, 32), device, torch.float16)
    actual, expected = run(gdn2, case), in_float64(reference.recurrent, case)
    for name, value in expected.items():
        # One product of operands that are cut short loses 7e-4.
        assert abs((actual[name] * value).sum() / value.square().sum() - 1) < 2e-4, name


@pytest.mark.parametrize("strong", [-30.0, -1e4, -math.inf])
def test_weak_decay_survives_beside_strong(strong, device):
    case = draw((1, 70, 1, 8, 8), device)
    case["g"][:, [2, 32, 63], :, ::2] = strong
    check(case)


def test_a_vanishing_decay_gradient_keeps_its_relative_accuracy(device):
    case = draw((1, 70, 1, 8, 8), device)
    case["g"].fill_(-16.0)
    assert check(case)["dg"].abs().max() < 1e-5


def test_repeated_keys_with_full_erasure(device):
    case = draw((1, 64, 1, 8, 8), device)
    case["k"][:] = case["k"][:, :1].clone()
    case["b"].fill_(1.0)
    case["g"].zero_()
    assert_near(run(gdn2, case), in_float64(reference.recurrent, case), 1e-4)


@pytest.mark.parametrize("absent", ["initial_state", "do", "d_final"])
def test_optional_tensors(absent, device):
    case = draw((1, 20, 1, 4, 4), device)
    del case[absent]
    check(case)


def test_one_gradient_alone(device):
    check(draw((1, 20, 1, 4, 4), device), grad=["g"])


def test_q_cannot_reach_a_gradient_through_the_final_state(device):
    case = draw((1, 20, 1, 4, 4), device)
    del case["do"]
    case["q"].fill_(math.nan)
    actual = run(gdn2, case)
    assert all(x.isfinite().all() for name, x in actual.items() if name != "o")


def test_layout_changes_no_bit_and_inputs_stay_as_they_were(device):
    case = draw((1, 20, 2, 5, 3), device)
    before = {name: x.clone() for name, x in case.items()}
    plain = run(gdn2, case)
    assert_identical(case, before)
    transposed = {name: x.mT.contiguous().mT for name, x in case.items()}
    assert_identical(run(gdn2, transposed), plain)
    misaligned = {name: F.pad(x.flatten(), (1, 0))[1:].view_as(x) for name, x in case.items()}
    assert_identical(run(gdn2, misaligned), plain)


def test_no_result_depends_on_uninitialised_memory(device, monkeypatch):
    for name in ("empty", "empty_like"):
        make = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *a, make=make, **k: poisoned(make(*a, **k)))
    check(draw((1, 20, 1, 70, 35), device))


def poisoned(x):
    return x.fill_(math.nan) if x.is_floating_point() else x


@pytest.mark.parametrize("name", INPUTS + UPSTREAM)
def test_nan_is_kept_and_spreads_only_within_a_chunk(name, device):
    case = draw((1, 48, 1, 4, 4), device)
    case[name][(0, 0, 1, 1) if name in ("initial_state", "d_final") else (0, 20, 0, 1)] = math.nan
    actual = run(gdn2, case)
    for result, expected in in_float64(reference.recurrent, case).items():
        ours, theirs = actual[result].isnan(), expected.isnan()
        assert ours[theirs].all(), result
        is_state = result in ("final", "dinitial_state")
        # The NaN's own chunk is the second of three.
        for part in [slice(None)] if is_state else [slice(0, 16), slice(32, 48)]:
            assert ours[:, part].any() == theirs[:, part].any(), result


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("w", lambda x: x[..., :1], ValueError, "w must have shape"),
        ("initial_state", lambda x: x.mT, ValueError, "initial_state must have shape"),
        ("k", lambda x: x[0], ValueError, "4 dimensions"),
        ("k", lambda x: x.repeat(1, 1, 1, 43), ValueError, "from 1 to 128"),
        ("g", lambda x: x.double(), TypeError, "g must be float32"),
        ("b", lambda x: x.to("meta"), ValueError, "b is on meta"),
    ],
)
def test_bad_arguments_are_refused(name, change, error, message, device):
    case = draw((1, 2, 1, 3, 2), device)
    case[name] = change(case[name])
    with pytest.raises(error, match=message):
        gdn2(**{key: case[key] for key in INPUTS})
