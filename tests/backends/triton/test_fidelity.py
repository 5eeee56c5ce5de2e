"""Small kernels on which the interpreter must agree with compiled code.

Each case returns what the kernel gave and what PyTorch says it should give. With a GPU, the
interpreter also runs them, in a subprocess that executes this file, and the two are compared.
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fuzzkern.backends.triton import install
from fuzzkern.model.trace import Unrunnable

install()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import rsqrt  # noqa: E402
from triton.language.extra.libdevice import tanh  # noqa: E402

NAN, INF = math.nan, math.inf
CASES = {}


def case(function=None, *, tolerance=0.0):
    """Register a case. With no tolerance, the values must be equal."""
    if function is None:
        return lambda function: case(function, tolerance=tolerance)
    CASES[function.__name__] = function, tolerance
    return function


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@triton.jit
def apply_kernel(x, y, out, OP: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    results = OP(tl.load(x + lanes), tl.load(y + lanes))
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + lanes, results[row])


def apply(device, op, x, y, *expected, dtype=None):
    """Run `op(x, y)`, which returns one value for each of `expected`."""
    dtype = dtype or expected[0].dtype
    want = torch.stack([row.to(dtype).expand(x.shape) for row in expected])
    out = torch.zeros_like(want, device=device)
    apply_kernel[(1,)](x.to(device), y.to(device), out, op, x.numel())
    return out, want


@triton.jit
def arithmetic(x, y):
    return x + y, x - y, x * y, x / y, x + 1, x * 0.3, tl.abs(x), x < y, tl.where(x > 0.5, x, 2.5)


def narrow_arithmetic(device, dtype):
    # Powers of two make the GPU's approximate division exact.
    x, y = randn(64, dtype=dtype), (2 ** randn(64, seed=1).round()).to(dtype)
    scaled = x * torch.tensor(0.3, dtype=dtype).expand(64)
    rows = x + y, x - y, x * y, x / y, x + 1, scaled, x.abs(), x < y, x.where(x > 0.5, 2.5)
    return apply(device, arithmetic, x, y, *rows, dtype=torch.float32)


@case
def bfloat16_arithmetic(device):
    return narrow_arithmetic(device, torch.bfloat16)


@case
def float16_arithmetic(device):
    return narrow_arithmetic(device, torch.float16)


@triton.jit
def narrow(x, y):
    toward_zero = x.to(tl.bfloat16, fp_downcast_rounding="rtz")
    bits = x.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return x.to(tl.bfloat16), x.to(tl.float16), y.to(tl.bfloat16), toward_zero, bits


@case
def casts_round_to_nearest_even(device):
    x = randn(64)
    x[:8] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 255.9, 3.4e38, 1e-40, -INF, 65520, 1e-7])
    y = torch.arange(250, 314, dtype=torch.int32)
    truncated = (x.view(torch.int32) & -65536).view(torch.float32)
    rows = x.bfloat16(), x.half(), y.bfloat16(), truncated, x.bfloat16().view(torch.int16)
    return apply(device, narrow, x, y, *rows, dtype=torch.float32)


@triton.jit
def through_float8(x, y):
    return x.to(tl.float8e4nv).to(tl.float32), x.to(tl.float8e5).to(tl.float32), y.to(tl.float32)


@case
def float8_rounds_and_saturates(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8")
    x = randn(256) * 4 ** (2 * randn(256, seed=1))
    x[:8] = torch.tensor([1.0625, 1.1875, 1.99, 500, -1e6, INF, NAN, 2**-10])
    every_code = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    e4 = x.clamp(-448, 448).to(torch.float8_e4m3fn)
    e5 = x.clamp(-57344, 57344).to(torch.float8_e5m2)
    return apply(device, through_float8, x, every_code, e4, e5, every_code, dtype=torch.float32)


@triton.jit
def to_integer(x, y):
    return x.to(tl.int32), x.to(tl.uint32), y.to(tl.int64)


@case
def float_to_integer_saturates(device):
    x = torch.tensor([1.9, -1.9, 3e9, -3e9, INF, -INF, NAN, 5e9])
    y = torch.tensor([1.9, -1.9, 1e19, -1e19, INF, -INF, 0.5, 2.0**40])
    top = 2**31 - 1
    signed = [1, -1, top, -top - 1, top, -top - 1, 0, top]
    unsigned = [1, 0, 3_000_000_000, 0, 2**32 - 1, 0, 0, 2**32 - 1]
    wide = [1, -1, 2**63 - 1, -(2**63), 2**63 - 1, -(2**63), 0, 2**40]
    return apply(device, to_integer, x, y, *map(torch.tensor, (signed, unsigned, wide)))


@triton.jit
def integer_operators(x, y):
    unsigned = x.to(tl.uint32, bitcast=True)
    high = tl.umulhi(unsigned, unsigned)
    return x // y, x % y, x >> 1, unsigned >> 1, ~unsigned, x * x, (x > 0) + (y > 0), high


@case
def integer_arithmetic(device):
    x, y = ints(7, -7, 7, -7, 2**31 - 1, -(2**31), 0, 65536), ints(2, 2, -2, -2, 3, 3, 5, 7)
    unsigned = x.long() % 2**32
    high = torch.tensor([value**2 >> 32 for value in unsigned.tolist()])
    quotient = x.div(y, rounding_mode="trunc")
    rows = quotient, x.fmod(y), x >> 1, unsigned >> 1, 2**32 - 1 - unsigned, x * x
    return apply(device, integer_operators, x, y, *rows, (x > 0) ^ (y > 0), high, dtype=torch.int64)


@triton.jit
def extremes(x, y):
    kept = tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    clamped = tl.clamp(x, -1.0, 2.0)
    searches = tl.argmax(y, 0), tl.argmin(y, 0)
    return (tl.maximum(x, y), tl.minimum(x, y), kept, clamped, tl.max(x), tl.min(x)) + searches  # noqa: RUF005


@case
def maximum_drops_nan(device):
    x, y = torch.tensor([NAN, 5, -3, NAN]), torch.tensor([1.0, 4, 4, 1])
    clamped = torch.tensor([-1.0, 2, -1, -1])
    scalars = torch.tensor([5, -3, 1, 0])
    return apply(device, extremes, x, y, x.fmax(y), x.fmin(y), x.maximum(y), clamped, *scalars)


@triton.jit
def compose(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def larger(a, b):
    if a > b:  # noqa: SIM108
        result = a
    else:
        result = b
    return result


@triton.jit
def reductions(x, y):
    _, recurrence = tl.associative_scan((y, x), 0, compose)
    scans = tl.cumsum(x, 0), tl.cumsum(x, 0, reverse=True), tl.cumprod(y, 0), recurrence
    return (tl.sum(x, 0), x.max(0), tl.reduce(x, 0, larger), tl.sort(x)) + scans  # noqa: RUF005


@case
def bfloat16_reductions_and_scans(device):
    # Small integers, so that no order of summation rounds.
    x, y = (2 * randn(32)).round() + 0.0, randn(32, seed=1).sign()
    recurrence = x.clone()
    for i in range(1, 32):
        recurrence[i] += recurrence[i - 1] * y[i]
    scans = x.cumsum(0), x.flip(0).cumsum(0).flip(0), y.cumprod(0), recurrence
    rows = x.sum(), x.max(), x.max(), x.sort().values, *scans
    return apply(device, reductions, x.bfloat16(), y.bfloat16(), *rows)


@triton.jit
def rearrange(x, y):
    even, odd = tl.split(x.reshape(8, 2))
    square = x.reshape(4, 4)
    first = tl.interleave(odd, even), tl.flip(x, 0), tl.gather(x, y, 0), tl.histogram(y, 16)
    centred = square - tl.max(square, 1, keep_dims=True)
    second = tl.trans(square).ravel(), centred.ravel(), tl.cumsum(square, 1).ravel()
    return first + second


@case
def rearranging(device):
    x, y = (9 * randn(16)).round(), torch.arange(16, dtype=torch.int32) ** 2 % 16
    square = x.view(4, 4)
    first = x.view(8, 2).flip(1).ravel(), x.flip(0), x[y], y.bincount(minlength=16)
    second = square.T.ravel(), (square - square.amax(1, True)).ravel(), square.cumsum(1).ravel()
    return apply(device, rearrange, x, y, *first, *second)


@triton.jit
def library(x, y):
    first = tanh(x), rsqrt(y), libdevice.pow(y, x), libdevice.log1p(y), libdevice.expm1(x)
    second = libdevice.erfinv(x / 8), libdevice.lgamma(y), tl.extra.cuda.libdevice.atan2(x, y)
    third = libdevice.fast_expf(x), libdevice.round(x * 4), libdevice.llrint(x * 4), tl.erf(x)
    return first + second + third + (libdevice.isnan(x), libdevice.fast_dividef(x, y), y.log())


@case(tolerance=2e-5)
def libdevice_functions(device):
    x, y = randn(64), randn(64, seed=1).abs() + 0.1
    first = x.tanh(), y.rsqrt(), y**x, y.log1p(), x.expm1()
    second = (x / 8).erfinv(), y.lgamma(), x.atan2(y)
    third = x.exp(), (x * 4).round(), (x * 4).round(), x.erf()
    return apply(device, library, x, y, *first, *second, *third, x.isnan(), x / y, y.log())


@triton.jit
def boolean_keywords(x, y):
    total = tl.sum(x)
    return x > 0 and y > 0, x > 0 or y > 0, not x > 0, min(total, 1), max(total, 1, -4)


@case
def and_or_not_work_on_lanes(device):
    x, y = ints(1, 1, 0, 0), ints(1, 0, 1, 0)
    return apply(device, boolean_keywords, x, y, x & y, x | y, 1 - x, *ints(1, 2))


@triton.jit
def dot_kernel(a, b, out, PRECISION: tl.constexpr):
    tile = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile).T, input_precision=PRECISION))


def dot(device, a, b, precision=None):
    out = torch.zeros(32, 32, device=device)
    dot_kernel[(1,)](a.to(device), b.T.contiguous().to(device), out, precision)
    return out


@case
def dot_truncates_to_tf32_by_default(device):
    a = randn(32, 32)
    return dot(device, a, torch.eye(32)), (a.view(torch.int32) & -8192).view(torch.float32)


@case
def dot_in_ieee_precision(device):
    return dot(device, randn(32, 32), torch.eye(32), "ieee"), randn(32, 32)


@case(tolerance=2e-5)
def dot_in_tf32x3(device):
    a, b = randn(32, 32), randn(32, 32, seed=1)
    return dot(device, a, b, "tf32x3"), a @ b


@case
def float16_dot_accumulates_in_float32(device):
    a, b = (100 * randn(32, 32)).round().half(), (100 * randn(32, 32, seed=1)).round().half()
    return dot(device, a, b), a.float() @ b.float()


@case(tolerance=2e-5)
def bfloat16_dot(device):
    a, b = randn(32, 32, dtype=torch.bfloat16), randn(32, 32, dtype=torch.bfloat16, seed=1)
    return dot(device, a, b), a.float() @ b.float()


@triton.jit
def loop_kernel(out, n, stride, down):
    for row in range(n):
        tl.store(out + row, row * stride)
    for row in range(n.to(tl.int64)):
        tl.store(out + 4 + row, row * stride)
    for row in tl.range(-3, -7, -1):
        tl.store(out + 5 - row, row // 2)
    for _ in range(n, 0, down):
        tl.store(out + 12, 1)
    big = 2147483647
    tl.store(out + 13, big + 1)


@case
def loop_variables_wrap_as_int32(device):
    out = torch.zeros(14, dtype=torch.int64, device=device)
    loop_kernel[(1,)](out, 4, 2**30, -1)
    wrapped, wide = [0, 2**30, -(2**31), -(2**30)], [0, 2**30, 2**31, 3 * 2**30]
    return out, torch.tensor([*wrapped, *wide, -1, -2, -2, -3, 0, -(2**31)])


@triton.jit
def scalar_kernel(out, half, fraction, flag, large, one, wide: tl.int64):
    tl.store(out, fraction)
    tl.store(out + 1, tl.load(half) * fraction)
    tl.store(out + 2, flag.to(tl.int32) + flag)
    tl.store(out + 3, large * 4)
    tl.store(out + 4, tl.sum(tl.arange(0, one) + 7))
    tl.store(out + 5, wide * 1073741824)


@case
def scalar_arguments_are_typed(device):
    out = torch.zeros(6, dtype=torch.float64, device=device)
    half = torch.tensor([4.0], dtype=torch.float16, device=device)
    scalar_kernel[(1,)](out, half, 0.1, True, 2**31, 1, 8)
    tenth = torch.tensor(0.1).item()
    return out, torch.tensor([tenth, 4 * tenth, 2, 2**33, 7, 2**33], dtype=torch.float64)


@triton.jit
def masked_kernel(x, out, n):
    lanes = tl.arange(0, 8)
    tl.store(out + lanes, tl.load(x + lanes, mask=lanes < n))
    tl.store(out + 8 + lanes, tl.load(x + lanes, mask=lanes < n, other=-1.5))


@case
def masked_lanes_read_zero_or_other(device):
    x, out = torch.ones(8, dtype=torch.bfloat16, device=device), torch.ones(16, device=device)
    masked_kernel[(1,)](x, out, 5)
    return out, torch.tensor([1.0] * 5 + [0] * 3 + [1] * 5 + [-1.5] * 3)


@triton.jit
def atomic_kernel(sums, peaks, locks, x):
    lanes = tl.arange(0, 8)
    values = tl.load(x + lanes)
    tl.atomic_add(sums + lanes % 2, values.to(tl.bfloat16), mask=lanes < 6)
    tl.atomic_max(peaks + lanes // 4, values)
    tl.atomic_add(locks + 1, tl.atomic_cas(locks, 0, 5))


@case
def atomics(device):
    x = torch.tensor([-1.5, -2, -3, -4, 5, 6.5, 7, 8], device=device)
    sums = torch.zeros(2, dtype=torch.bfloat16, device=device)
    peaks, locks = torch.full((2,), -INF, device=device), ints(0, 0).to(device)
    atomic_kernel[(3,)](sums, peaks, locks, x)
    return torch.cat([sums.float(), peaks, locks]), torch.tensor([1.5, 1.5, -1.5, 8, 5, 10])


def assert_agree(name, got, want, between):
    _, tolerance = CASES[name]
    got = got.cpu()
    if tolerance:
        same = torch.isclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        same = (got == want) | (got.isnan() & want.isnan())
    wrong = [tuple(index) for index in (~same).nonzero().tolist()]
    shown = "\n".join(f"  {i}: {got[i].item()!r} against {want[i].item()!r}" for i in wrong[:12])
    assert not wrong, f"{name}, {between}: {len(wrong)} of {same.numel()} differ\n{shown}"


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.interpreter
@pytest.mark.parametrize("name", CASES)
def test_interpreter_matches_torch(name):
    assert_agree(name, *CASES[name][0]("cpu"), "interpreter against torch")


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    path = tmp_path_factory.mktemp("fidelity") / "results.pt"
    search = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": search}
    subprocess.run([sys.executable, __file__, path], env=environment, check=True, timeout=120)
    return torch.load(path)


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_interpreter_matches_gpu(name, interpreted):
    compiled, _ = CASES[name][0]("cuda")
    assert not isinstance(interpreted[name], str), f"the interpreter raised {interpreted[name]}"
    assert_agree(name, compiled, interpreted[name], "GPU against interpreter")


def interpret(function):
    try:
        return function("cpu")[0]
    except (Exception, Unrunnable) as error:
        return repr(error)


if __name__ == "__main__":
    torch.save({name: interpret(function) for name, (function, _) in CASES.items()}, sys.argv[1])
