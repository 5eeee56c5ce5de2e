"""Copies the upstream gradient with `clone()`, which keeps a transposed layout."""

import torch
import triton
import triton.language as tl
from _pointwise import grid, load, positions

import fuzzkern as fk

GATE = "LAY-01"


def reference(x):
    return x * 0.5


@triton.jit
def halve_in_place(ptr, n):
    at = positions()
    tl.store(ptr + at, load(ptr, at, n) * 0.5, at < n)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.clone(memory_format=torch.contiguous_format)
        halve_in_place[grid(out)](out, out.numel())
        return out

    @staticmethod
    def backward(ctx, grad):
        flat = grad.clone().as_strided([grad.numel()], [1])
        halve_in_place[grid(flat)](flat, flat.numel())
        return flat.view(grad.shape)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 32), "N": (1, 512)},
    grad=["x"],
    nominal={"M": 8, "N": 256},
)
def triton_backward_upstream_strides(x):
    return Halve.apply(x)
