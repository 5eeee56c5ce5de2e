"""Targets for compiling with no GPU. Only their launches matter, so most kernels are trivial."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

import fuzzkern as fk

SCRATCH = torch.zeros(1, device="cuda")


def copying(kernel, **options):
    return fk.target(
        reference=lambda x: x.clone(),
        inputs={"x": fk.tensor("N", contiguous=True)},
        dims={"N": (1, 64)},
        **{"dtypes": ["float32"], **options},
    )(kernel)


@triton.jit
def copy_kernel(x, y, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 1024, "too wide")
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n), at < n)


@triton.jit
def count_kernel(x, count, n):
    at = tl.arange(0, 64)
    tl.store(count, (tl.load(x + at, at < n, 0) != 0).to(tl.int32).sum() + tl.max(at * 0, 0))


@gluon.jit
def gluon_kernel(x, y, n, ROWS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    staged = gl.allocate_shared_memory(gl.float32, [ROWS, 128], plain).index(n % ROWS)
    at = gl.arange(0, 128, layout)
    staged.store(gl.load(x + at, at < n))
    gl.store(y + at, staged.load(layout), at < n)


@triton.jit
def descriptor_kernel(source, y):
    tl.store(y + tl.arange(0, 64), source.load([0]))


def copy(x, block, kernel=copy_kernel, grid=(1,)):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    kernel[grid](x, y, len(x), block)
    return y


def tuned(*blocks):
    kernel = triton.autotune([triton.Config({"ROWS": rows}) for rows in blocks], [])(gluon_kernel)

    def launch(x):
        kernel[(1,)](x, y := torch.empty_like(x), len(x))
        return y

    return launch


def count_nonzero(x):
    count_kernel[(1,)](x, count := x.new_empty(1, dtype=torch.int32), len(x))
    return count


class Staged(torch.autograd.Function):
    """The backward pass's tile is four times the number that the forward pass counted."""

    @staticmethod
    def forward(ctx, x):
        ctx.count = count_nonzero(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.is_cuda
        return copy(gradient, (ctx.count.cpu() * 4).tolist()[0])


@torch.library.custom_op("offline::copy", mutates_args=(), device_types="cuda")
def copy_operator(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return copy(x, count_nonzero(x).item())


def branching(x):
    assert x.is_cuda and x.device == SCRATCH.device and torch.cuda.is_available()
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
        major, _ = torch.cuda.get_device_capability(x.device)
        return copy(x.to("cuda:0").cuda(), 128 if major == 10 else 64)


def falling_back(x):
    try:
        return copy(x, 512, gluon_kernel)
    except triton.OutOfResources:
        return copy(x, 64)


def guessing(x):
    return copy(x, 64 if copy(x, 2, gluon_kernel).any() else 1024)


@gluon.jit
def lookup_kernel(table, y):
    gl.store(y, gl.load(table).to(gl.float32))


def looking_up(x):
    """Gluon cannot be interpreted, but this kernel cannot have changed its table."""
    lookup_kernel[(1,)](table := torch.tensor([128], device=x.device), torch.empty_like(x))
    return copy(x, int(table))


def autocasting(x):
    with torch.autocast("cuda", torch.bfloat16):
        return copy(x @ torch.eye(len(x), device=x.device), 1024)


def describing(x):
    descriptor_kernel[(1,)](TensorDescriptor.from_tensor(x, [64]), y := torch.empty_like(x))
    return y


by_device = copying(branching, name="by_device", dtypes=["float32", "float16"])
staged = copying(lambda x: Staged.apply(x), name="staged", grad=["x"])
operator = copying(lambda x: copy_operator(x), name="operator")
one_config_too_large = copying(tuned(512, 2), name="one_config_too_large")
all_configs_too_large = copying(tuned(512, 1024), name="all_configs_too_large")
fallback = copying(falling_back, name="fallback")
guess = copying(guessing, name="guess")
lookup = copying(looking_up, name="lookup")
autocast = copying(autocasting, name="autocast")
descriptor = copying(describing, name="descriptor")
uncompilable = copying(lambda x: copy(copy(x, 1024), 64), name="uncompilable")
tall_grid = copying(lambda x: copy(x, 64, grid=(1, 2**16)), name="tall_grid")
no_kernel = copying(lambda x: x.clone(), name="no_kernel")
