"""A two-pass layer norm that keeps padded lanes out of the variance."""

import torch
import triton
import triton.language as tl
from _layer_norm import EPS, reference

import fuzzkern as fk


@triton.jit
def layer_norm(x_ptr, w_ptr, b_ptr, out_ptr, n, eps, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * n
    cols = tl.arange(0, BLOCK)
    mask = cols < n
    x = tl.load(x_ptr + base + cols, mask, 0.0).to(tl.float32)
    w = tl.load(w_ptr + cols, mask, 0.0).to(tl.float32)
    b = tl.load(b_ptr + cols, mask, 0.0).to(tl.float32)
    centred = tl.where(mask, x - tl.sum(x / n), 0.0)
    rstd = tl.rsqrt(tl.sum(centred * (centred / n)) + eps)
    tl.store(out_ptr + base + cols, centred * rstd * w + b, mask)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N"), "b": fk.tensor("N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    nominal={"M": 4, "N": 256},
)
def triton_layer_norm(x, w, b):
    m, n = x.shape
    x, w, b = x.contiguous(), w.contiguous(), b.contiguous()
    out = torch.empty_like(x)
    layer_norm[(m,)](x, w, b, out, n, EPS, BLOCK=triton.next_power_of_2(n))
    return out
