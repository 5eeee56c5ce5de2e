"""Row-wise log-softmax with a Triton backward pass, as an autograd.Function.

Bug: the backward kernel takes the upstream gradient's column stride to be 1.
Trigger: an upstream gradient that is transposed, stepped or broadcast along its columns.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def forward_kernel(x_ptr, y_ptr, stride_x, N, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(x_ptr + row * stride_x + cols, mask=mask, other=-float("inf")).to(tl.float32)
    x -= tl.max(x, 0)
    tl.store(y_ptr + row * N + cols, x - tl.log(tl.sum(tl.exp(x), 0)), mask=mask)


@triton.jit
def backward_kernel(
    y_ptr, dy_ptr, dx_ptr, stride_dym, stride_dyn, N, BLOCK: tl.constexpr, BUG: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    dy_cols = cols.to(tl.int64)
    if not BUG:
        dy_cols *= stride_dyn
    dy = tl.load(dy_ptr + row * stride_dym + dy_cols, mask=mask, other=0.0).to(tl.float32)
    y = tl.load(y_ptr + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    tl.store(dx_ptr + row * N + cols, dy - tl.exp(y) * tl.sum(dy, 0), mask=mask)


class LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bug):
        assert x.ndim == 2
        if x.stride(1) != 1:
            x = x.contiguous()
        M, N = x.shape
        y = x.new_empty(M, N)
        forward_kernel[(M,)](x, y, x.stride(0), N, BLOCK=triton.next_power_of_2(N))
        ctx.save_for_backward(y)
        ctx.bug = bug
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        M, N = y.shape
        dx = torch.empty_like(y)
        backward_kernel[(M,)](
            y, dy, dx, *dy.stride(), N, BLOCK=triton.next_power_of_2(N), BUG=ctx.bug
        )
        return dx, None


def reference(x):
    return torch.log_softmax(x, dim=-1)


SPEC = {
    "reference": reference,
    "inputs": {"x": fk.tensor("M N", range=(-50, 50))},
    "dims": {"M": (1, 32), "N": (1, 2048)},
    "grad": ["x"],
    "precision": "dtype",  # The backward pass reads the saved output in the working dtype.
}


@fk.target(**SPEC)
def log_softmax_bwd(x):
    return LogSoftmax.apply(x, False)


@fk.target(**SPEC)
def log_softmax_bwd_bug(x):
    return LogSoftmax.apply(x, True)
