"""Hopper's float8 accumulation: the interpreter's model, and the budget that a harness declares."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern.backends.triton.interpreter import wgmma
from fuzzkern.backends.triton.interpreter.formats import Handle
from fuzzkern.model.case import Mark, Values
from fuzzkern.oracle.noise import MARGIN, Arithmetic
from tests.support import broken, case_of

DECLARED = "float8 accumulation"
FORMATS = {torch.float8_e4m3fn: tl.float8e4nv, torch.float8_e5m2: tl.float8e5}


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.interpreter),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
    ]
)
def device(request):
    if request.param != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param


@triton.jit
def matmul_kernel(a, b, c, K, ROWS: tl.constexpr, IMPRECISE: tl.constexpr, HOW: tl.constexpr):
    m, n, k = tl.arange(0, ROWS), tl.arange(0, 16), tl.arange(0, 128)
    acc = tl.zeros((ROWS, 16), tl.float32)
    for start in range(128 if HOW == "drops a tile" else 0, K, 128):
        x = tl.load(a + m[:, None] * K + start + k[None, :])
        y = tl.load(b + n[None, :] * K + start + k[:, None])
        if HOW == "adds":
            acc += tl.dot(x, y)
        else:
            acc = tl.dot(x, y, acc, max_num_imprecise_acc=IMPRECISE)
    tl.store(c + m[:, None] * 16 + n[None, :], acc)


def matmul(a, b, how="chains", imprecise=None, warps=4):
    c = a.new_empty(len(a), 16, dtype=torch.float32)
    matmul_kernel[(1,)](a, b, c, a.shape[1], len(a), imprecise, how, num_warps=warps)
    return c


def drawn(rows, depth, dtype=torch.float8_e4m3fn, spread=0):
    generator = torch.Generator().manual_seed(rows)
    values = torch.randn(rows, depth, generator=generator)
    if not spread:
        return values.abs().to(dtype)
    return (values * 2.0 ** torch.randint(-spread, 5, values.shape, generator=generator)).to(dtype)


@pytest.mark.parametrize(
    ("rows", "options", "least", "most"),
    [
        (64, {}, 0.02, 0.05),
        (64, {"how": "adds"}, 2e-4, 3e-3),
        (64, {"imprecise": 64}, 5e-5, 1e-3),
        (64, {"imprecise": 0}, 0, 2e-5),
        (64, {"warps": 2}, 0, 2e-5),
        (32, {}, 0, 2e-5),
    ],
)
def test_only_wgmma_is_imprecise_and_promoting_bounds_it(device, rows, options, least, most):
    a, b = drawn(rows, 2048), drawn(16, 2048)
    exact = a.double() @ b.double().T
    error = 1 - matmul(a.to(device), b.to(device), **options).cpu() / exact
    assert least <= error.abs().max() <= most


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("imprecise", [None, 64])
@pytest.mark.parametrize("spread", [0, 12])
def test_the_model_gives_the_hardwares_bits(dtype, imprecise, spread):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    a, b = drawn(64, 1024, dtype, spread), drawn(16, 1024, dtype, spread)
    acc = np.zeros((64, 16), np.float32)
    for x, y in zip(a.float().split(128, 1), b.float().split(128, 1), strict=True):
        tiles = Handle(x.numpy(), FORMATS[dtype]), Handle(y.numpy().T, FORMATS[dtype])
        acc = wgmma.dot(*tiles, acc, imprecise or wgmma.UNLIMITED)
    assert np.array_equal(matmul(a.cuda(), b.cuda(), imprecise=imprecise).cpu().numpy(), acc)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("depth", [2, 3, 8, 32, 128, 512])
@pytest.mark.parametrize("precision", [None, DECLARED])
def test_the_budget_bounds_the_model_for_any_codes(dtype, depth, precision):
    """Each row draws its positive codes from a span of its own, subnormals included."""
    rng = np.random.default_rng(depth)
    spans = np.sort(rng.integers(0, 0x7C, (2, 2, 96, 1)), 0)
    codes = np.zeros((2, 96, max(depth, 32)), np.uint8)
    codes[..., :depth] = rng.integers(spans[0], spans[1] + 1, (2, 96, depth))
    codes[:, ::2, 0] = rng.integers(0, 0x7C, (2, 48))
    a, b = torch.from_numpy(codes).view(dtype).double()
    tiles = (Handle(x.float().numpy(), FORMATS[dtype]) for x in (a, b.T))
    got = wgmma.dot(*tiles, np.zeros((96, 96), np.float32), wgmma.UNLIMITED if precision else 128)
    count, size, squares = a.sign() @ b.sign().T, a @ b.T, a.square() @ b.square().T
    error = Arithmetic.of("float32", precision, True).float8_error(count, size, squares)
    assert ((torch.from_numpy(got) - size).abs() <= MARGIN * error).all()


def target_of(how, precision=None, factor=1.0):
    inputs = {"a": fk.tensor("64 128*T", contiguous=True), "b": fk.tensor("16 128*T")}
    return fk.target(
        reference=lambda a, b: a @ b.T,
        inputs=inputs,
        dims={"T": (1, 16)},
        dtypes=["float8_e4m3fn"],
        out_dtype="float32",
        precision=precision,
    )(lambda a, b: matmul(a, b.contiguous(), how) * factor)


def with_both(target, values):
    return case_of(target, {"T": 16}).with_values("a", values).with_values("b", values)


@pytest.mark.parametrize(
    "values",
    [
        Values("uniform"),
        Values("constant", scale=0.9375, marks=(Mark("96.0", ((0, 1),)),)),
        Values("constant", scale=0.9375, marks=(Mark("16.0", ((0, 32),)),)),
    ],
)
def test_a_long_chain_needs_the_declaration_and_promoted_tiles_do_not(device, values):
    case = with_both(target_of("chains"), values)
    assert broken(target_of("chains"), case, device) == ["CMP-01:value"]
    assert not broken(target_of("chains", DECLARED), case, device)
    assert not broken(target_of("adds"), case, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fast", "precision", "expected"),
    [(False, None, []), (True, None, ["CMP-01:value"]), (True, DECLARED, [])],
)
def test_cublas_needs_the_declaration_only_for_fast_accumulation(fast, precision, expected):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")

    def kernel(a, b):
        one = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)

    target = replace(target_of("chains", precision), kernel=kernel)
    assert broken(target, with_both(target, Values("uniform")), "cuda") == expected


@pytest.mark.parametrize(("how", "factor"), [("chains", 1.02), ("drops a tile", 1.0)])
def test_the_declaration_hides_no_wrong_scale_or_dropped_tile(device, how, factor):
    target = target_of(how, DECLARED, factor)
    assert broken(target, with_both(target, Values("sparse")), device) == ["CMP-01:value"]
