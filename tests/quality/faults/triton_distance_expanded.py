"""Expands |x - y|^2 into norms and a dot product, which cancel for nearby points."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "ORD-03"
POINTS = fk.tensor("M N", range=(-1e4, 1e4))


def reference(x, y):
    return (x - y).square().sum(-1)


@triton.jit
def distance(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)
    y = tl.load(y_ptr + row * n + cols, cols < n, 0.0).to(tl.float32)
    tl.store(out_ptr + row, tl.sum(x * x) + tl.sum(y * y) - 2 * tl.sum(x * y))


@fk.target(
    reference=reference,
    inputs={"x": POINTS, "y": POINTS},
    dims={"M": (1, 8), "N": (1, 1024)},
    nominal={"M": 4, "N": 64},
)
def triton_distance_expanded(x, y):
    m, n = x.shape
    out = x.new_empty(m)
    distance[(m,)](x.contiguous(), y.contiguous(), out, n, BLOCK=triton.next_power_of_2(n))
    return out
