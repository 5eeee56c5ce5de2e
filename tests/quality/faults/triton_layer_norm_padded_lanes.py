"""Subtracts the mean from padded lanes too, so that they enter the variance."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "CMP-03"
EPS = 1e-5


def reference(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt()


@triton.jit
def layer_norm(x_ptr, out_ptr, n, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * n + cols
    x = tl.load(x_ptr + at, cols < n, 0.0).to(tl.float32)
    centred = x - tl.sum(x / n)
    tl.store(out_ptr + at, centred * tl.rsqrt(tl.sum(centred * (centred / n)) + eps), cols < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 256},
)
def triton_layer_norm_padded_lanes(x):
    m, n = x.shape
    out = x.new_empty(m, n)
    layer_norm[(m,)](x.contiguous(), out, n, EPS, BLOCK=triton.next_power_of_2(n))
    return out
