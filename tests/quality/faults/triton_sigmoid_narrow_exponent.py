"""Rounds the argument of `exp2` to the input's dtype."""

import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "PRC-01"


def reference(x):
    return x.sigmoid()


@triton.jit
def sigmoid(x_ptr, out_ptr, n):
    at = positions()
    exponent = (load(x_ptr, at, n) * -1.4426950408889634).to(x_ptr.dtype.element_ty)
    tl.store(out_ptr + at, 1 / (1 + tl.exp2(exponent.to(tl.float32))), at < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_sigmoid_narrow_exponent(x):
    out = x.new_empty(x.shape)
    sigmoid[grid(x)](x.contiguous(), out, x.numel())
    return out
