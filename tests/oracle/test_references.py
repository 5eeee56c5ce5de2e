"""References as libraries write them: with casts, fixed dtypes, numpy and Python floats."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuzzkern as fk
from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.model.case import Mark, Recipe, Values
from fuzzkern.model.executor import ExecRequest
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.reference.expected import run_reference
from tests.support import broken, case_of, verdict_on

N = 12
WEIGHT = torch.linspace(0.5, 1.5, N * N).view(N, N).tril()
FLOAT8 = torch.float8_e4m3fn


def target_of(kernel, reference, n=N, **options):
    options = {"inputs": {"x": fk.tensor("M N")}, "dims": {"M": [3], "N": [n]}} | options
    return fk.target(reference=reference, name="t", **options)(kernel)


def with_values(target, dtype="float32", **values):
    return case_of(target, dtype=dtype, tensors={"x": Recipe(values=Values(**values))})


def spoiled(function, factor=1.05):
    def kernel(x):
        y = function(x)
        scale = torch.ones(y.numel(), device=y.device)
        scale[y.detach().float().abs().argmax()] = factor
        return (y.float() * scale.view(y.shape)).to(y.dtype)

    return kernel


def expected_of(target, case, device="cpu"):
    call = build_call(target, case, device)
    return call, run_reference(target, call, math.inf)


class NumpyExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.exp(x.detach().float().cpu().numpy())).to(x)

    @staticmethod
    def backward(ctx, gradient):
        x, g = (t.detach().float().cpu().numpy() for t in (*ctx.saved_tensors, gradient))
        return torch.from_numpy(np.exp(x) * g).to(gradient)


class CastingSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.float().square().to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return (2 * ctx.saved_tensors[0].float() * gradient.float()).to(gradient.dtype)


def into_buffers(x):
    total, out = torch.zeros(len(x), device=x.device), torch.empty_like(x)
    for column in range(x.shape[1]):
        total += x[:, column]
        out[:, column] = total
    return out


def by_out(x):
    out = torch.empty(0, device=x.device)
    torch.exp(x.detach().float(), out=out)
    return (out * x).type_as(x)


def autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x.float().abs() @ WEIGHT.to(x.device)).float().sqrt()


def masked(x):
    assert x.dtype != torch.float64
    mask = torch.zeros(N, dtype=x.dtype, device=x.device)
    mask[N // 2 :] = torch.finfo(x.dtype).min
    return F.softmax(x + mask, -1, dtype=torch.float32).to(x.dtype)


def rotated(x):
    pairs = torch.view_as_complex(x.float().reshape(len(x), -1, 2))
    angles = torch.arange(N // 2, device=x.device) / 3
    turned = pairs * torch.polar(torch.ones_like(angles), angles).conj()
    return torch.view_as_real(turned).flatten(1).type_as(x)


def with_module(x):
    norm = torch.nn.LayerNorm(N).to(x.device)
    norm.weight.data = WEIGHT[-1].to(x.device)
    return norm(x.float()).to(x.dtype)


def attention(x):
    q = x.float()[None, None]
    return F.scaled_dot_product_attention(q, q, q)[0, 0].to(x.dtype)


DIFFERENTIABLE = {
    "up and down": lambda x: x.float().exp().to(x.dtype),
    "type": lambda x: x.type(torch.float32).tanh().type(x.dtype),
    "dtype=": lambda x: x.softmax(-1, dtype=torch.float32) * x.sum(dtype=torch.float32),
    "default dtype": lambda x: x * (torch.arange(N, device=x.device) / 7).cos(),
    "captured weights": lambda x: x.float() @ WEIGHT.to(x.device),
    "a cast midway": lambda x: (x.float().sigmoid().to(x.dtype).float() * x).to(x.dtype),
    "used twice": lambda x: (x * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype),
    "half": lambda x: (x.half() * 3).float().abs().sqrt(),
    "sgn": lambda x: x.half().sgn().float() * x.float(),
    "buffers": into_buffers,
    "out=": by_out,
    "autocast": autocast,
    "finfo": masked,
    "complex": rotated,
    "module": with_module,
    "attention": attention,
    "function": lambda x: CastingSquare.apply(x),
    "numpy function": lambda x: NumpyExp.apply(x),
}
# A gradient in these is rounded to the working dtype before it is added to another.
SUMMED_GRADIENTS = {"dtype=", "used twice", "a cast midway", "out="}


def numpy_gelu(x):
    a = x.float().cpu().numpy()
    y = 0.5 * a * (1 + np.tanh(0.7978845608 * (a + 0.044715 * a**3)))
    return torch.from_numpy(y).to(x)


def numpy_writes(x):
    out = torch.zeros(x.shape)
    np.cumsum(x.float().cpu().numpy(), axis=1, out=out.numpy())
    return out.to(x)


def python_softplus(x):
    out = torch.empty_like(x)
    for i, j in np.ndindex(*x.shape):
        out[i, j] = math.log(1 + math.exp(x[i, j].item()))
    return out


def python_sums(x):
    return torch.tensor([sum(row) for row in x.tolist()], dtype=x.dtype, device=x.device)


FORWARD_ONLY = {
    "sparse": lambda x: torch.sparse.mm(x.float().relu().to_sparse(), WEIGHT.to(x.device)),
    "bit-cast": lambda x: (x.float().view(torch.int32) & 0x7FFFFFFF).view(torch.float32).exp(),
    "inference mode": torch.inference_mode()(lambda x: F.linear(x.float(), x.float()).to(x.dtype)),
    "numpy": numpy_gelu,
    "numpy writes": numpy_writes,
    "item": python_softplus,
    "tolist": python_sums,
}
REFERENCES = DIFFERENTIABLE | FORWARD_ONLY


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", REFERENCES)
def test_its_own_run_passes_and_an_error_of_five_percent_does_not(name, dtype, device):
    reference = REFERENCES[name]
    summed = name in SUMMED_GRADIENTS and dtype == "bfloat16"
    right = target_of(reference, reference, grad=["x"] * (name in DIFFERENTIABLE and not summed))
    for values in ({}, {"scale": 4.0}):
        verdict = verdict_on(right, with_values(right, dtype, **values), device)
        assert (verdict.outcome, verdict.violations) == ("judged", ())
    wrong = target_of(spoiled(reference), reference)
    assert broken(wrong, with_values(wrong, dtype), device) == ["CMP-01:value"]


@pytest.mark.parametrize(
    ("reference", "exact"),
    [
        (DIFFERENTIABLE["up and down"], torch.exp),
        (DIFFERENTIABLE["half"], lambda x: (x * 3).abs().sqrt()),
        (DIFFERENTIABLE["default dtype"], lambda x: x * (torch.arange(N).double() / 7).cos()),
        (lambda x: x * torch.tensor(0.1, dtype=x.dtype), lambda x: x * 0.1),
        (into_buffers, lambda x: x.cumsum(-1)),
        (autocast, lambda x: (x.abs() @ WEIGHT.double()).sqrt()),
        (lambda x: NumpyExp.apply(x), torch.exp),
        (lambda x: CastingSquare.apply(x), torch.square),
    ],
)
def test_the_answer_is_float64_forward_and_backward(reference, exact):
    written, plain = (target_of(exact, function, grad=["x"]) for function in (reference, exact))
    call, got = expected_of(written, case_of(written, dtype="bfloat16"))
    want = run_reference(plain, call, math.inf)
    assert got.results.keys() == {"output 0", "gradient of x"}
    torch.testing.assert_close(got.results, want.results, rtol=1e-13, atol=1e-14)
    assert got.dtypes["output 0"] == reference(call.arguments["x"].values).dtype


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, FLOAT8, torch.float8_e5m2], ids=str)
def test_a_kernel_may_make_a_cast_down_or_leave_it_out(dtype, narrow):
    def reference(x):
        return x.float().tanh().to(narrow).float() @ WEIGHT

    for kernel in (reference, lambda x: x.float().tanh() @ WEIGHT):
        target = target_of(kernel, reference)
        assert broken(target, with_values(target, dtype)) == []
    wrong = target_of(spoiled(reference, 3), reference)
    assert broken(wrong, with_values(wrong, dtype)) == ["CMP-01:value"]


def test_a_cast_to_the_working_dtype_is_a_rounding_only_where_it_is_written():
    def rounds(x):
        return x.float().exp().to(x.dtype).float().sum(-1)

    for reference, gates in ((rounds, []), (lambda x: x.float().exp().sum(-1), ["CMP-01:value"])):
        target = target_of(rounds, reference)
        assert broken(target, with_values(target, "bfloat16")) == gates


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_up_or_into_the_output_leaves_the_budget_as_it_was(dtype):
    def budgets(reference):
        target, seen = target_of(lambda x: x.exp() * 2, reference, grad=["x"]), []
        executor = InProcessExecutor(target, "cpu", on_observation=seen.append)
        executor.run([ExecRequest(with_values(target, dtype))])
        return [float(m.ratios.median()) for m in seen[0].mismatches]

    plain = budgets(lambda x: x.exp())
    assert len(plain) == 2
    assert budgets(lambda x: x.float().exp().to(x.dtype).T.contiguous().T) == pytest.approx(
        plain, rel=0.2
    )


def test_a_float64_kernel_may_compute_in_float32_only_if_its_reference_does():
    def kernel(x):
        return x.float().exp().sum(-1).double()

    for reference, gates in ((kernel, []), (lambda x: x.exp().sum(-1), ["CMP-01:value"])):
        target = target_of(kernel, reference, n=500)
        assert broken(target, with_values(target, "float64")) == gates


def test_a_float8_output_must_be_the_nearest_value():
    def reference(x):
        return (x.float() * 20).clamp(-448, 448).to(FLOAT8)

    assert broken(target_of(reference, reference)) == []
    assert broken(target_of(lambda x: reference(x * 1.05), reference)) == ["CMP-01:value"]


def test_float8_inputs_reach_a_scaled_product(device):
    def reference(x):
        scale = torch.tensor(0.5, device=x.device)
        return torch._scaled_mm(x, x.T, scale, scale, out_dtype=torch.float32)

    for factor, gates in ((0.25, []), (0.27, ["CMP-01:value"])):
        target = target_of(lambda x, f=factor: x.float() @ x.float().T * f, reference, n=16)
        assert broken(target, with_values(target, "float8_e4m3fn"), device) == gates


def test_a_reference_that_asks_for_float64_still_gets_it():
    def reference(x):
        assert x.dtype == torch.float64
        return x.exp()

    assert broken(target_of(lambda x: x.exp(), reference)) == []
    assert broken(target_of(lambda x: x.exp() * 1.001, reference)) == ["CMP-01:value"]


def test_a_reference_that_ignores_dtypes_is_not_widened():
    target = target_of(lambda x: x, lambda x: x.to(x.device).view(-1).softmax(0), grad=["x"])
    assert not expected_of(target, case_of(target))[1].widened


def test_a_compiled_reference_runs_eagerly_and_the_kernel_stays_compiled():
    calls = []

    def backend(graph, _):
        return lambda *inputs: (calls.append(1), graph(*inputs))[1]

    compiled = torch.compile(lambda x: x.float().exp().sum(-1).to(x.dtype), backend=backend)
    assert broken(target_of(spoiled(compiled), compiled)) == ["CMP-01:value"]
    calls.clear()
    target = target_of(compiled, compiled)
    expected_of(target, case_of(target))
    assert not calls
    compiled(torch.ones(3, N))
    assert calls


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (numpy_gelu, lambda x: F.gelu(x, approximate="tanh")),
        (python_softplus, lambda x: (1 + x.exp()).log()),
        (python_softplus, lambda x: F.softplus(x)),
        (python_sums, lambda x: x.flip(-1).cumsum(-1)[:, -1]),
    ],
)
def test_arithmetic_outside_torch_gives_no_false_alarm(reference, kernel):
    target = target_of(kernel, reference)
    for values in ({"scale": 8.0}, {"shift": -9.0}, {"pattern": "cancel"}, {"scale": 1e-9}):
        assert broken(target, with_values(target, **values)) == []


def test_a_gradient_lost_in_numpy_names_the_line():
    def reference(x):
        return torch.from_numpy(np.exp(x.detach().numpy()))

    verdict = verdict_on(target_of(lambda x: x.exp(), reference, grad=["x"]))
    assert verdict.outcome == "invalid"
    assert f"{__file__}:{reference.__code__.co_firstlineno + 1}: " in verdict.note


def test_an_operator_with_no_float64_form_names_the_line():
    @torch.library.custom_op("fuzzkern_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.bfloat16:
            raise TypeError("unsupported dtype")
        return x / 2

    def reference(x):
        return halve(x.bfloat16())

    verdict = verdict_on(target_of(reference, reference))
    assert verdict.outcome == "invalid"
    assert f"{__file__}:{reference.__code__.co_firstlineno + 1}: " in verdict.note


def test_an_outer_product_has_the_declared_operand_precision():
    def kernel(x):
        narrow = x.bfloat16().float()
        return narrow[:, :, None] @ narrow[:, None, :]

    for precision, gates in ((None, ["CMP-01:value"]), ("bfloat16", [])):
        target = target_of(kernel, lambda x: x[:, :, None] * x[:, None, :], precision=precision)
        assert broken(target) == gates


@pytest.mark.parametrize(
    ("reference", "widened"),
    [
        (lambda x: x + torch.ones(N, dtype=x.dtype) * (x > 0).to(x.dtype), False),
        (lambda x: x + torch.finfo(x.dtype).eps, True),
        (lambda x: x.exp() if x.dtype == torch.float64 else x.sin(), True),
        (lambda x: x.double().exp().to(x.dtype) * 2, True),
    ],
)
def test_a_search_stops_widening_a_reference_that_only_passes_its_dtype_on(reference, widened):
    target = target_of(reference, reference)
    call = build_call(target, case_of(target, dtype="bfloat16", seed=1), "cpu")
    runs = [run_reference(target, call, math.inf, fast) for fast in (True, True, False)]
    assert [run.widened for run in runs] == [True, widened, True]


def test_a_cast_down_may_lose_a_subnormal():
    target = target_of(*[DIFFERENTIABLE["sgn"]] * 2)
    assert broken(target, with_values(target, marks=(Mark("1e-38", ((0, 1),)),))) == []


def test_a_bound_may_be_held_in_the_working_dtype():
    def reference(x):
        return x.abs().clamp(min=0.3).float() / 3

    target = target_of(reference, reference)
    assert broken(target, with_values(target, "bfloat16")) == []


def test_a_convolution_may_skip_its_padding():
    def kernel(x):
        return x[:, :1] * x[0, 1]

    target = target_of(kernel, lambda x: F.conv1d(x[:, None, :1], x[None, :1, :3], padding=1)[:, 0])
    first_weight = Mark("nan", ((2, 1), (0, 1)))
    assert broken(target, with_values(target, marks=(first_weight,))) == []


def test_a_product_into_out_gets_a_budget():
    def reference(x):
        return torch.mm(x, x.T, out=x.new_empty(0))

    assert broken(target_of(reference, reference, n=500)) == []
    assert broken(target_of(spoiled(reference, 1.001), reference)) == ["CMP-01:value"]
