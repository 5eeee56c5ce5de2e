"""Binary cross entropy with logits, as a hinge plus one softplus instead of two log-sigmoids."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice

import fuzzkern as fk

BLOCK = 1024


def reference(x, y):
    return -(y * F.logsigmoid(x) + (1 - y) * F.logsigmoid(-x))


@triton.jit
def bce_forward(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n, 0.0).to(tl.float32)
    y = tl.load(y_ptr + at, at < n, 0.0).to(tl.float32)
    # A GPU's exp and log1p flush subnormals, and a product does not.
    root = libdevice.exp(-0.5 * tl.abs(x))
    odds = root * root
    softplus = tl.where(odds < 2.0**-24, odds, libdevice.log1p(odds))
    tl.store(out_ptr + at, tl.where(x > 0, 1 - y, -y) * x + softplus, at < n)


@triton.jit
def bce_backward(x_ptr, y_ptr, grad_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < n, 0.0).to(tl.float32)
    y = tl.load(y_ptr + at, at < n, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + at, at < n, 0.0).to(tl.float32)
    # The odds go in as two factors, so that a large gradient survives odds that underflow.
    root = libdevice.exp(-0.5 * tl.abs(x))
    up, down = grad * (1 - y), grad * y
    dx = tl.where(x > 0, up - down * root * root, up * root * root - down)
    tl.store(dx_ptr + at, dx / (1 + root * root), at < n)


class BinaryCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        out, n = torch.empty_like(x), x.numel()
        bce_forward[(triton.cdiv(n, BLOCK),)](x, y, out, n, BLOCK)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        dx, n = torch.empty_like(x), x.numel()
        bce_backward[(triton.cdiv(n, BLOCK),)](x, y, grad.contiguous(), dx, n, BLOCK)
        return dx, None


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "y": fk.tensor("M N", range=(0, 1))},
    dims={"M": (1, 16), "N": (1, 512)},
    grad=["x"],
    nominal={"M": 8, "N": 64},
)
def triton_bce_with_logits(x, y):
    return BinaryCrossEntropy.apply(x.contiguous(), y.contiguous())
