"""Packed sequences, and gates that are absent or have one value a head."""

import math

import pytest
import torch
import triton

from fuzzkern.glr import gdn2, reference, rg_lru
from fuzzkern.glr.packing import safe_bounds
from tests.glr.test_gdn2 import (
    GATES,
    INPUTS,
    UPSTREAM,
    assert_identical,
    assert_near,
    check,
    draw,
    in_float64,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on NaN and Inf

STATES = ("initial_state", "d_final", "final", "dinitial_state")


def packed(bounds, device, heads=1):
    case = draw((1, bounds[-1], heads, 5, 3), device)
    states = draw((len(bounds) - 1, 0, heads, 5, 3), device)
    case |= {name: states[name] for name in STATES if name in states}
    return case | {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device=device)}


def part(tensors, bounds, n):
    """What belongs to sequence n."""
    return {
        name: x[n : n + 1] if name in STATES else x[:, bounds[n] : bounds[n + 1]]
        for name, x in tensors.items()
        if name != "cu_seqlens"
    }


def check_all(case):
    expected = in_float64(reference.recurrent, case)
    for function in (reference.chunked, reference.recurrent_fused):
        assert_near(in_float64(function, case), expected, 1e-12)
    return check(case)


def test_the_reference_runs_each_packed_sequence_alone(device):
    bounds = [0, 3, 3, 8]
    case = packed(bounds, device, heads=2)
    together = in_float64(reference.recurrent, case)
    for n in range(3):
        alone = in_float64(reference.recurrent, part(case, bounds, n))
        assert_near(part(together, bounds, n), alone, 1e-14)


@pytest.mark.parametrize(
    ("bounds", "heads"), [([0, 0, 15, 32, 32, 33, 33], 2), ([0, 63, 129], 1), ([0, 0, 0], 1)]
)
def test_packed_sequences(bounds, heads, device):
    case = packed(bounds, device, heads)
    assert_near(
        in_float64(reference.chunked, case), in_float64(reference.recurrent, case), tolerance=1e-12
    )
    check(case)


def test_boundaries_of_any_width_stride_and_place(device):
    case = packed([0, 2, 7], device)
    stepped = torch.tensor([9, 0, 9, 2, 9, 7], device=device)[1::2]
    plain = check_all(case)
    assert_identical(run(gdn2, case | {"cu_seqlens": stepped}), plain)
    assert_identical(run(gdn2, case | {"cu_seqlens": stepped.cpu()}), plain)


def test_a_nan_never_leaves_its_sequence(device):
    bounds = [0, 5, 23, 30]
    case = packed(bounds, device)
    clean = run(gdn2, case)
    for name in INPUTS + UPSTREAM:
        part(case, bounds, 1)[name].fill_(math.nan)
    spoilt = run(gdn2, case)
    assert all(x.isnan().all() for x in part(spoilt, bounds, 1).values())
    for n in (0, 2):
        assert_identical(part(spoilt, bounds, n), part(clean, bounds, n))


BAD_BOUNDS = [[1, 3, 7], [0, 3, 6], [0, 3, 8], [0, 9, 7], [0, -1, 7], [0, 2**63 - 1, -9, 7]]


@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_boundaries_raise_on_the_host_and_are_replaced_on_a_device(bounds, device):
    case = packed([0] * (len(bounds) - 1) + [7], device)
    with pytest.raises(ValueError, match=r"cu_seqlens must (run from 0 to T = 7|not decrease)"):
        run(gdn2, case | {"cu_seqlens": torch.tensor(bounds)})
    replaced, valid = safe_bounds(torch.tensor(bounds, device=device), 7)
    assert not valid
    assert replaced.tolist() == [0] + [7] * (len(bounds) - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bad_boundaries_on_a_gpu_make_every_output_nan(bounds, device):
    case = packed([0] * (len(bounds) - 1) + [7], device)
    actual = run(gdn2, case | {"cu_seqlens": torch.tensor(bounds, device=device)})
    assert actual["o"].isnan().all()
    assert actual["final"].isnan().all()


@pytest.mark.parametrize(
    ("batch", "cu_seqlens", "error", "message"),
    [
        (1, [0, 7], TypeError, "int32 or int64 tensor, not list"),
        (1, torch.tensor([0.0, 7.0]), TypeError, "not torch.float32"),
        (1, torch.tensor([[0, 7]]), ValueError, "cu_seqlens must have shape"),
        (1, torch.tensor([0]), ValueError, "cu_seqlens must have shape"),
        (2, torch.tensor([0, 7]), ValueError, "B must be 1"),
        (1, torch.tensor([0, 3, 7]), ValueError, r"initial_state must have shape \(2,"),
        (1, torch.tensor([0, 7], device="meta"), ValueError, "cu_seqlens is on meta"),
    ],
)
def test_bad_packing_is_refused(batch, cu_seqlens, error, message, device):
    with pytest.raises(error, match=message):
        run(gdn2, draw((batch, 7, 1, 3, 2), device) | {"cu_seqlens": cu_seqlens})


@pytest.mark.interpreter
def test_cpu_tensors_without_the_interpreter_are_refused():
    x = torch.zeros(1, 3, 1, 2)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        for call in (lambda: gdn2(x, x, x, x, x, x), lambda: rg_lru(x[0], x[0], x[0])):
            with pytest.raises(ValueError, match=r"no GPU.*TRITON_INTERPRET=1"):
                call()


@pytest.mark.parametrize("absent", ["g", "b", "w", "bw"])
def test_an_absent_gate_is_a_neutral_one(absent, device):
    case = draw((1, 18, 1, 5, 3), device)
    neutral = case | {name: torch.full_like(case[name], name == "w") for name in absent}
    case = {name: x for name, x in case.items() if name not in set(absent)}
    expected = in_float64(reference.recurrent, neutral, grad=case)
    assert_near(check_all(case), expected, 1e-5)


def test_without_b_an_infinite_state_stays_infinite(device):
    case = draw((1, 20, 1, 3, 2), device, torch.float16)
    del case["b"]
    case["initial_state"][0, 0, 1, 1] = math.inf
    actual, expected = run(gdn2, case), in_float64(reference.recurrent, case)
    for name in ("o", "final"):
        assert expected[name].isinf().any()
        torch.testing.assert_close(actual[name].double(), expected[name], rtol=0, atol=0.01)


def test_one_gate_a_head_is_rounded_once(device):
    case = draw((1, 18, 1, 24, 20), device)
    case |= {name: case[name][..., 0].bfloat16() for name in GATES}
    actual, expected = run(gdn2, case), in_float64(reference.recurrent, case)
    for name in GATES:
        assert actual[f"d{name}"].dtype == torch.bfloat16
        torch.testing.assert_close(
            actual[f"d{name}"].double(), expected[f"d{name}"], rtol=2**-8, atol=1e-6
        )


def test_mixed_dtypes(device):
    case = draw((1, 18, 1, 5, 3), device, torch.bfloat16)
    case |= {"g": case["g"].float(), "q": case["q"].half(), "w": case["w"].float()}
    actual = check(case)
    assert all(actual[f"d{name}"].dtype == case[name].dtype for name in INPUTS)
