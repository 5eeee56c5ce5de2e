"""float8 through every gate. Each test runs on the CPU, and with `-m gpu` on a GPU."""

import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.errors import HarnessError
from fuzzkern.fuzzer.aspects import aspects
from fuzzkern.fuzzer.battery import battery
from fuzzkern.model.case import Layout, Mark, Values
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.memory import bits
from fuzzkern.runtime.script import input_statements
from tests.support import broken, case_of, verdict_on

E4, E5 = "float8_e4m3fn", "float8_e5m2"
both_formats = pytest.mark.parametrize("dtype", [E4, E5])


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.param


def unary(kernel, dtype, reference=lambda x: x * 1, spec=None, **options):
    inputs, dims = {"x": spec or fk.tensor("M N")}, {"M": (0, 4), "N": (1, 70)}
    declare = fk.target(reference=reference, inputs=inputs, dims=dims, dtypes=[dtype], **options)
    return declare(kernel)


def marked(target, *values):
    marks = (Mark(repr(value), ((at, 1), (0, 1))) for at, value in enumerate(values))
    return case_of(target).with_values("x", Values(marks=tuple(marks)))


def product(dtype, kernel):
    return fk.target(
        reference=lambda x, y: x * y,
        inputs={"x": fk.tensor("M N"), "y": fk.tensor("M N")},
        dims={"M": (0, 4), "N": (1, 70)},
        dtypes=[dtype],
        grad=["x", "y"],
    )(kernel)


@both_formats
def test_a_sound_kernel_passes_the_whole_battery_with_gradients(device, dtype):
    target = product(dtype, lambda x, y: (x.float() * y.float()).to(x.dtype))
    twice = case_of(target, same={"y": "x"})
    for case in [*battery(target.domain), twice]:
        verdict = verdict_on(target, case, device)
        assert (verdict.outcome, verdict.violations) == ("judged", ()), case
    assert "gradients" in verdict_on(target, None, device).exercised


@both_formats
def test_a_wrong_gradient_is_found(device, dtype):
    def kernel(x, y):
        wide = x.float()
        return ((wide * 1.25 - wide.detach() / 4) * y.float()).to(x.dtype)

    assert broken(product(dtype, kernel), None, device) == ["CMP-02:value"]


def reads_past_the_end(x):
    return x.as_strided(x.shape, x.stride(), x.storage_offset() + 1).clone()


def leaves_one_unwritten(x):
    out = torch.empty_like(x)
    out[:, 1:] = x[:, 1:]
    return out


def overwrites_its_input(x):
    out = x.clone()
    bits(x)[0, 0] ^= 1
    return out


def as_the_other_format(x):
    other = torch.float8_e5m2 if x.dtype is torch.float8_e4m3fn else torch.float8_e4m3fn
    return x.view(other).float().to(x.dtype)


@both_formats
@pytest.mark.parametrize("seed", [0, 1], ids=["poison 0xFF", "poison 0x7B"])
@pytest.mark.parametrize(
    ("kernel", "gate"),
    [
        (reads_past_the_end, "MEM-01:read"),
        (leaves_one_unwritten, "MEM-02:unwritten"),
        (overwrites_its_input, "MEM-03:input"),
        (as_the_other_format, "CMP-01:value"),
        (lambda x: x, "ORD-02:alias"),
        (lambda x: x.float(), "PRC-01:dtype"),
        (lambda x: x.clone().view(torch.float8_e4m3fnuz), "PRC-01:dtype"),
    ],
)
def test_each_gate_sees_its_fault(device, dtype, seed, kernel, gate):
    target = unary(kernel, dtype)
    assert broken(target, case_of(target, seed=seed), device)[0] == gate


@both_formats
def test_ignored_strides_are_found(device, dtype):
    target = unary(lambda x: x.as_strided(x.shape, (x.shape[1], 1)).clone(), dtype)
    assert not broken(target, None, device)
    transposed = case_of(target).with_layout("x", Layout(order=(1,)))
    assert broken(target, transposed, device) == ["CMP-01:value"]


@both_formats
def test_a_cached_input_is_found(device, dtype):
    cache = {}

    def kernel(x):
        return x.new_tensor(cache.setdefault("x", x.float().tolist()), dtype=torch.float32)

    assert broken(unary(kernel, dtype, out_dtype="float32"), None, device) == ["ORD-02:stale"]


@both_formats
def test_flushed_subnormals_are_found(device, dtype):
    tiny = torch.finfo(getattr(torch, dtype)).smallest_normal
    target = unary(lambda x: (x.float() * (x.float().abs() >= tiny)).to(x.dtype), dtype)
    assert broken(target, marked(target, tiny / 2), device) == ["EXC-02:flushed"]


@pytest.mark.parametrize(
    ("dtype", "want", "got", "expected"),
    [
        *((E4, want, got, []) for want in (470.0, 1e6, math.inf) for got in (448.0, math.nan)),
        *((E5, want, got, []) for want in (1e6, math.inf) for got in (57344.0, math.inf)),
        (E4, -math.inf, -448.0, []),
        (E4, math.nan, math.nan, []),
        (E4, math.nan, -448.0, ["EXC-01:swallowed"]),
        (E4, 1e6, -448.0, ["EXC-01:swallowed"]),
        (E4, 1e6, 416.0, ["EXC-01:swallowed"]),
        (E4, 448.0, math.nan, ["EXC-01:minted"]),
        (E5, 57344.0, math.inf, ["EXC-01:minted"]),
        (E5, 1e6, math.nan, ["EXC-01:class"]),
        (E5, math.nan, math.inf, ["EXC-01:class"]),
    ],
)
def test_any_casts_answer_to_an_overflow_passes_and_no_other(device, dtype, want, got, expected):
    def kernel(x):
        return torch.full_like(x, got).to(getattr(torch, dtype))

    target = unary(kernel, "float32", out_dtype=dtype)
    case = case_of(target).with_values("x", Values(marks=(Mark(repr(want)),)))
    assert broken(target, case, device) == expected


@triton.jit
def quantise_kernel(x, out, count, LARGEST: tl.constexpr, STEP: tl.constexpr):
    at = tl.arange(0, 512)
    values = tl.load(x + at, at < count) * 3.3
    if STEP == "clamp":
        values = tl.clamp(values, -LARGEST, LARGEST)
    if STEP == "scale":
        values *= 0.95
    if STEP == "bfloat16":
        values = values.to(tl.bfloat16).to(tl.float32)
    if STEP == "truncate":
        mask: tl.constexpr = -(1 << 20) if LARGEST == 448 else -(1 << 21)
        values = (values.to(tl.int32, bitcast=True) & mask).to(tl.float32, bitcast=True)
    tl.store(out + at, values.to(out.dtype.element_ty), at < count)


@both_formats
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("none", []),
        ("bfloat16", []),
        ("clamp", ["EXC-01:swallowed"]),
        ("scale", ["CMP-01:value"]),
        ("truncate", ["CMP-01:value"]),
    ],
)
def test_a_triton_quantiser_is_held_to_rounding_to_nearest(device, dtype, step, expected):
    if device != "cpu" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")

    def kernel(x):
        out = torch.empty_like(x, dtype=getattr(torch, dtype))
        quantise_kernel[(1,)](x, out, x.numel(), torch.finfo(out.dtype).max, step)
        return out

    target = unary(kernel, "float32", lambda x: x * 3.3, out_dtype=dtype)
    specials = (math.nan, math.inf, -1e6, 1e-3) if step in ("none", "clamp") else ()
    assert broken(target, marked(target, *specials), device) == expected


@triton.jit
def widen_kernel(x, out):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


def test_triton_loses_nan_and_inf_between_e5m2_and_bfloat16(device):
    if device != "cpu" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("older GPUs convert in another way")
    codes = torch.tensor([0x3C, 0x7C, 0xFC, 0x7F], dtype=torch.uint8, device=device)
    out = torch.empty(4, dtype=torch.bfloat16, device=device)
    widen_kernel[(1,)](codes.view(torch.float8_e5m2), out)
    assert out.tolist() == [1, 65536, -65536, 114688]


@pytest.mark.parametrize(
    ("dtype", "codes"), [(E4, [0x7F, 0x7E, 0xFE, 0x7E]), (E5, [0x7F, 0x7C, 0xFC, 0x7B])]
)
def test_special_inputs_have_the_same_bits_everywhere(device, dtype, codes):
    target = unary(lambda x: x.clone(), dtype)
    call = build_call(target, marked(target, math.nan, math.inf, -math.inf, 1e9), device)
    assert bits(call.arguments["x"].values)[0, :4].tolist() == codes


def test_inf_in_e4m3fn_does_not_count_as_a_test_of_inf():
    target = unary(lambda x: x.clone(), E4)
    assert list(aspects(marked(target, math.inf), target.domain)) == ["values"]
    assert list(aspects(marked(target, math.nan), target.domain)) == ["nonfinite"]


@both_formats
@pytest.mark.parametrize("columns", [3, 70])
@pytest.mark.parametrize("scale", [1.0, 2.0**-8, 1e5])
def test_an_exported_script_makes_the_same_bits(dtype, columns, scale):
    target = unary(lambda x: x.clone(), dtype, grad=["x"])
    case = marked(target, math.nan, -math.inf, 1e9).with_dims({"N": columns})
    case = case.with_values("x", replace(case.tensors["x"].values, scale=scale))
    case = case.with_layout("x", Layout(order=(1,), offset=1))
    scope = {"torch": torch, "nan": math.nan, "inf": math.inf}
    source = input_statements(target, case, "cpu")
    exec("import functools\n" + source, scope)
    operand, made = build_call(target, case, "cpu").arguments["x"], scope["inputs"]["x"]
    assert torch.equal(bits(made), bits(operand.values))
    assert made.stride() == operand.strides
    assert dtype == E5 or "inf" not in source


@pytest.mark.parametrize("name", [torch.float8_e4m3fnuz, "float8_e8m0fnu", "fp8e4b15"])
def test_other_formats_are_refused_by_name(name):
    with pytest.raises(HarnessError, match=r"not supported.*only float8_e4m3fn and float8_e5m2"):
        fk.tensor("N", name)


@pytest.mark.parametrize("bounds", [(1e-6, 1e-3), (0.9, 0.93), (500, 600), (-600, -500)])
def test_a_range_that_holds_no_float8_value_is_refused(bounds):
    with pytest.raises(HarnessError, match="holds no float8_e4m3fn value"):
        unary(lambda x: x.clone(), E4, spec=fk.tensor("M N", range=bounds))
