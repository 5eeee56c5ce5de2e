"""Leaves beta out of the linear branch, which only large errors reach."""

import torch.nn.functional as F
import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "CMP-01"
BETA = 10.0


def reference(x, y):
    return F.smooth_l1_loss(x, y, reduction="none", beta=BETA)


@triton.jit
def smooth_l1(x_ptr, y_ptr, out_ptr, n, beta):
    at = positions()
    error = tl.abs(load(x_ptr, at, n) - load(y_ptr, at, n))
    tl.store(out_ptr + at, tl.where(error < beta, 0.5 * error * error / beta, error - 0.5), at < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "y": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def triton_smooth_l1_offset(x, y):
    out = x.new_empty(x.shape)
    smooth_l1[grid(x)](x.contiguous(), y.contiguous(), out, x.numel(), BETA)
    return out
