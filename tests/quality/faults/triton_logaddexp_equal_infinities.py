"""Subtracts the inputs, and so gives NaN instead of -inf where both are -inf."""

import torch
import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "EXC-01"


def reference(a, b):
    gap = torch.where(a == b, 0, (a - b).abs())
    return torch.maximum(a, b) + (1 + (-gap).exp()).log()


@triton.jit
def logaddexp(a_ptr, b_ptr, out_ptr, n):
    at = positions()
    a, b = load(a_ptr, at, n), load(b_ptr, at, n)
    tl.store(out_ptr + at, tl.maximum(a, b) + tl.log(1 + tl.exp(-tl.abs(a - b))), at < n)


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M N"), "b": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_logaddexp_equal_infinities(a, b):
    out = a.new_empty(a.shape)
    logaddexp[grid(a)](a.contiguous(), b.contiguous(), out, a.numel())
    return out
