"""The fused float64 recurrence against the eager one, on whichever device there is."""

import itertools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fuzzkern.glr.reference import recurrent, recurrent_fused

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, on NaN and Inf

INPUTS = ("q", "k", "v", "g", "b", "w", "initial_state")
UPSTREAM = ("do", "d_final")
SMALL = (1, 4, 2, 3, 9)
SHAPES = [
    (1, 1, 1, 1, 1),
    (2, 7, 3, 5, 3),
    (1, 40, 1, 32, 16),
    (2, 3, 1, 33, 17),
    (1, 3, 2, 65, 1),
    (1, 2, 1, 128, 128),
    (0, 5, 1, 3, 2),
    (2, 0, 1, 3, 2),
]


def draw(shape, device):
    B, T, H, K, V = shape
    rng = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=rng, dtype=torch.float64).to(device)

    return {
        "q": F.normalize(normal(B, T, H, K), dim=-1),
        "k": F.normalize(normal(B, T, H, K), dim=-1),
        "v": normal(B, T, H, V),
        "g": -normal(B, T, H, K).abs() / 32,
        "b": normal(B, T, H, K).sigmoid(),
        "w": normal(B, T, H, V).sigmoid(),
        "initial_state": normal(B, H, K, V),
        "do": normal(B, T, H, V),
        "d_final": normal(B, H, K, V),
    }


def run(function, case, grad=INPUTS, scale=None):
    """Both outputs and the gradients, by name. A gradient that nothing reaches is None."""
    inputs = {n: case[n].detach().requires_grad_(n in grad) for n in INPUTS if n in case}
    o, final = function(**inputs, scale=scale, cu_seqlens=case.get("cu_seqlens"))
    used = [
        (y, case[n]) for y, n in ((o, "do"), (final, "d_final")) if n in case and y.requires_grad
    ]
    if used:
        torch.autograd.backward(*zip(*used, strict=True))
    return {"o": o, "final": final} | {f"d{name}": x.grad for name, x in inputs.items()}


def check(case, **options):
    actual, expected = run(recurrent_fused, case, **options), run(recurrent, case, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12, equal_nan=True)
    assert actual["final"].requires_grad == expected["final"].requires_grad


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(shape, device):
    check(draw(shape, device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 256, 4, 64, 64), (1, 512, 2, 128, 127)], ids=str)
def test_long_sequences(shape, device):
    check(draw(shape, device))


def packed(bounds, device):
    case = draw((1, bounds[-1], 2, 3, 9), device)
    states = draw((len(bounds) - 1, 0, 2, 3, 9), device)
    case |= {name: states[name] for name in ("initial_state", "d_final")}
    return case | {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32, device=device)}


@pytest.mark.parametrize("bounds", [[0, 3], [0, 0, 1, 1, 4, 4]], ids=str)
def test_packed_sequences_do_not_meet(bounds, device):
    case = packed(bounds, device)
    check(case)
    case["k"][0, 0, 0, 0] = case["do"][0, -1, 1, 0] = math.nan
    check(case)
    with pytest.raises(ValueError, match="must run from 0"):
        run(recurrent_fused, case | {"cu_seqlens": case["cu_seqlens"] + 1})


@pytest.mark.gpu
def test_packed_sequences_can_be_captured_in_a_graph(device):
    case = packed([0, 2, 7], device)
    run(recurrent_fused, case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = run(recurrent_fused, case)
    case["cu_seqlens"][1] = 5
    graph.replay()
    torch.testing.assert_close(actual, run(recurrent, case), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("scale", [0.1, 0.0, 1])
def test_scale_keeps_its_precision(scale, device):
    check(draw(SMALL, device), scale=scale)


@pytest.mark.parametrize("grad", [(), *((name,) for name in INPUTS)], ids=str)
def test_some_gradients(grad, device):
    check(draw(SMALL, device), grad=grad)


@pytest.mark.parametrize("absent", ["initial_state", *UPSTREAM])
def test_optional_tensors(absent, device):
    case = draw(SMALL, device)
    del case[absent]
    check(case)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", INPUTS + UPSTREAM)
def test_special_values_land_in_the_same_places(name, value, device):
    for absent, time in [(None, 1), ("do", 3), ("d_final", 0)]:
        case = draw((1, 4, 1, 3, 9), device)
        case[name][0, time % case[name].shape[1], 0, 1] = value
        case.pop(absent, None)
        check(case)


def test_padding_does_not_turn_infinity_into_nan(device):
    case = {name: x.abs() for name, x in draw((1, 1, 1, 3, 3), device).items()}
    case["v"][..., 0] = case["do"][..., 1] = math.inf
    check(case)
    actual = run(recurrent_fused, case)
    assert actual["o"][..., 0].isposinf().all()
    assert actual["dq"].isposinf().all()


def test_other_dtypes(device):
    case = draw(SMALL, device)
    check(case | {"initial_state": case["initial_state"].float()}, grad=["k"])
    check({name: x.float() for name, x in case.items()})


def transposed(x):
    return x.mT.contiguous().mT


def misaligned(x):
    return F.pad(x.flatten(), (1, 0))[1:].view_as(x)


@pytest.mark.parametrize("layout", [torch.clone, transposed, misaligned])
def test_layout_changes_no_bit_and_inputs_stay_as_they_were(layout, device):
    case = draw(SMALL, device)
    case["g"].zero_()  # PyTorch's own exp may round differently in another layout.
    moved = {name: layout(x) for name, x in case.items()}
    actual, expected = run(recurrent_fused, moved), run(recurrent_fused, case)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(moved, case, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ((1, 2, 1, 129, 2), lambda q: q, "from 1 to 128"),
        (SMALL, lambda q: q[:, :1], "shapes do not agree"),
        (SMALL, lambda q: q.to("meta"), "one device"),
    ],
)
def test_bad_arguments_are_refused(shape, change, message, device):
    case = draw(shape, device)
    with pytest.raises(ValueError, match=message):
        run(recurrent_fused, case | {"q": change(case["q"])})


def test_six_variants_compile_for_hopper_and_stay_in_float64(tmp_path):
    search = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    extra = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": search}
    output = subprocess.check_output(
        [sys.executable, __file__], env=os.environ | extra, timeout=120
    )
    assert sorted(json.loads(output)) == ["token_scan_backward"] * 3 + ["token_scan_forward"] * 3
    listings = [path.read_text() for path in tmp_path.rglob("*.ptx")]
    assert len(listings) == 6
    for ptx in listings:
        assert ".target sm_90" in ptx
        assert not any(word in ptx for word in (".f32", "atom.", "fma."))


def compile_without_a_gpu():
    """The name of each kernel that a stub driver is asked to load."""
    import triton
    from triton.backends.compiler import GPUTarget

    loaded = []

    def load_binary(name, *_):
        loaded.append(name)
        return "module", "function", 32, 0, 1024

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: lambda *_: None,
        utils=SimpleNamespace(
            load_binary=load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
        ),
    )
    triton.runtime.driver.set_active(driver)
    for shape, layout, grad in itertools.product(SHAPES, [torch.clone, misaligned], [INPUTS, ()]):
        run(recurrent_fused, {name: layout(x) for name, x in draw(shape, "cpu").items()}, grad)
    return loaded


if __name__ == "__main__":
    print(json.dumps(compile_without_a_gpu()))
