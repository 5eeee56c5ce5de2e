"""Targets for the tests of `strength`. A comment marks each line that a test looks for."""

import itertools

import torch
import triton
import triton.language as tl

import fuzzkern as fk

_CALLS = itertools.count()


@triton.jit
def tile(row_ptr, start, N, BLOCK: tl.constexpr):
    columns = start + tl.arange(0, BLOCK)
    return tl.load(row_ptr + columns, columns < N, 0.0)  # load


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["N"])
@triton.jit
def sum_kernel(x_ptr, y_ptr, x_stride, y_stride, N, DOUBLED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)  # row
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):  # loop
        total += tile(x_ptr + row * x_stride, start, N, BLOCK).to(tl.float32)  # sum
    if DOUBLED:
        total = total * 2  # doubled
    tl.store(y_ptr + row * y_stride, tl.sum(total))  # store


def launch(x, doubled=False):
    y = torch.empty(len(x), device=x.device)
    sum_kernel[(len(x),)](x, y, x.stride(0), y.stride(0), x.shape[1], doubled)
    return y


def declared(**changes):
    usual = {
        "reference": lambda x: x.sum(-1),
        "inputs": {"x": fk.tensor("M N", contiguous="N", range=(-8, 8))},
        "dims": {"M": (1, 4), "N": (1, 100)},
        "nominal": {"M": 2},
        "dtypes": ["float32"],
    }
    return fk.target(**usual | changes)


@declared()
def row_sum(x):
    return launch(x)


@declared(dims={"M": (1, 4), "N": [32, 64]})
def whole_tiles(x):
    return launch(x)


@declared(precision="tf32", reference=lambda x: (x @ torch.ones_like(x[:1]).T)[:, 0])
def loose(x):
    return launch(x)


@declared()
def wrong_when_ragged(x):
    return launch(x) + (x.shape[1] % 16 != 0)


@declared()
def always_wrong(x):
    return launch(x) + 1


@declared()
def unsteady(x):
    return launch(x) * (1 + next(_CALLS) % 3 * 2**-23)


@declared()
def no_triton(x):
    return x.sum(-1)


@triton.jit
def countdown_kernel(x_ptr, y_ptr):
    left = tl.load(x_ptr + tl.program_id(0))
    while left > 0:
        left = left - 1  # countdown
    tl.store(y_ptr + tl.program_id(0), left)


@triton.jit
def exp_kernel(x_ptr, y_ptr):
    x = tl.load(x_ptr + tl.program_id(0)).to(tl.float32)  # upcast
    tl.store(y_ptr + tl.program_id(0), tl.exp(x))


@fk.target(
    reference=lambda x: x * 0,
    inputs={"x": fk.lengths("M", low=1, high=3)},
    dims={"M": (1, 2)},
)
def countdown(x):
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    countdown_kernel[(len(x),)](x.contiguous(), y)
    return y


@fk.target(
    reference=torch.exp,
    inputs={"input": fk.tensor("M", contiguous=True, range=(-2, 2))},
    dims={"M": (1, 4)},
    dtypes=["float16"],
)
def half_exp(input):
    y = torch.empty_like(input)
    exp_kernel[(len(y),)](input, y)
    return y
