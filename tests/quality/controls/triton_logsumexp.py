"""Logsumexp of a row held in one tile."""

import triton
import triton.language as tl

import fuzzkern as fk


def reference(x):
    return x.logsumexp(-1)


@triton.jit
def logsumexp(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, float("-inf")).to(tl.float32)
    peak = tl.max(x)
    shift = tl.where(tl.abs(peak) == float("inf"), 0.0, peak)
    tl.store(out_ptr + row, tl.log(tl.sum(tl.exp(x - shift))) + shift)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 256},
)
def triton_logsumexp(x):
    m, n = x.shape
    out = x.new_empty(m)
    logsumexp[(m,)](x.contiguous(), out, n, BLOCK=triton.next_power_of_2(n))
    return out
