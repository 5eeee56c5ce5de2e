"""RMS norm, forward and backward, with the weight's gradient summed from float32 rows."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

EPS = 1e-6


def reference(x, w):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * w


@triton.jit
def normalise(x, n, eps):
    rstd = tl.rsqrt(tl.sum(x * (x / n)) + eps)
    return x * rstd, rstd


@triton.jit
def rms_forward(x_ptr, w_ptr, out_ptr, n, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * n + cols, cols < n
    normed, _ = normalise(tl.load(x_ptr + at, mask, 0.0).to(tl.float32), n, eps)
    tl.store(out_ptr + at, normed * tl.load(w_ptr + cols, mask, 0.0).to(tl.float32), mask)


@triton.jit
def rms_backward(x_ptr, w_ptr, grad_ptr, dx_ptr, dw_ptr, n, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * n + cols, cols < n
    normed, rstd = normalise(tl.load(x_ptr + at, mask, 0.0).to(tl.float32), n, eps)
    grad = tl.load(grad_ptr + at, mask, 0.0).to(tl.float32)
    dnormed = grad * tl.load(w_ptr + cols, mask, 0.0).to(tl.float32)
    tl.store(dx_ptr + at, (dnormed - normed * tl.sum(dnormed / n * normed)) * rstd, mask)
    tl.store(dw_ptr + at, grad * normed, mask)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        m, n = x.shape
        out = torch.empty_like(x)
        rms_forward[(m,)](x, w, out, n, EPS, BLOCK=triton.next_power_of_2(n))
        return out

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        m, n = x.shape
        dx, dw = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        rms_backward[(m,)](x, w, grad.contiguous(), dx, dw, n, EPS, BLOCK=triton.next_power_of_2(n))
        return dx, dw.sum(0).to(w.dtype)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "w": fk.tensor("N")},
    dims={"M": (1, 8), "N": (1, 4096)},
    grad=["x", "w"],
    nominal={"M": 4, "N": 256},
)
def triton_rms_norm(x, w):
    return RMSNorm.apply(x.contiguous(), w.contiguous())
