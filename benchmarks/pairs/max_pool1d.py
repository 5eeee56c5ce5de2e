"""1-D max pooling over (batch, channels, length), with stride, padding and dilation.

Bug: taps outside the row are loaded as 0 instead of -inf.
Trigger: padding above 0, and a window at the edge whose values are all negative.
"""

import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def max_pool_kernel(
    x_ptr,
    y_ptr,
    L,
    OUT,
    stride,
    padding,
    dilation,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    best = tl.full([BLOCK], -float("inf"), tl.float32)
    for tap in tl.static_range(K):
        pos = offs * stride - padding + tap * dilation
        mask = (offs < OUT) & (pos >= 0) & (pos < L)
        if BUG:
            x = tl.load(x_ptr + row * L + pos, mask=mask, other=0.0)
        else:
            x = tl.load(x_ptr + row * L + pos, mask=mask, other=-float("inf"))
        best = tl.maximum(best, x.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
    tl.store(y_ptr + row * OUT + offs, best, mask=offs < OUT)


def launch(x, kernel_size, stride, padding, dilation, bug):
    assert padding <= kernel_size // 2, "padding must be at most half the kernel size"
    x = x.contiguous()
    B, C, L = x.shape
    out_len = (L + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
    assert out_len > 0, "input is shorter than the window"
    y = x.new_empty(B, C, out_len)
    max_pool_kernel[(B * C, triton.cdiv(out_len, 256))](
        x, y, L, out_len, stride, padding, dilation, K=kernel_size, BLOCK=256, BUG=bug
    )
    return y


def reference(x, kernel_size, stride, padding, dilation):
    return F.max_pool1d(x, kernel_size, stride, padding, dilation)


SPEC = {
    "reference": reference,
    "inputs": {
        "x": fk.tensor("B C L"),
        "kernel_size": fk.choice(2, 3, 5),
        "stride": fk.choice(2, 1, 3),
        "padding": fk.choice(0, 1, 2),
        "dilation": fk.choice(1, 2),
    },
    "dims": {"B": (1, 4), "C": (1, 8), "L": (1, 1024)},
    "where": lambda L, kernel_size, padding, dilation: (
        padding <= kernel_size // 2 and L + 2 * padding > dilation * (kernel_size - 1)
    ),
}


@fk.target(**SPEC)
def max_pool1d(x, kernel_size, stride, padding, dilation):
    return launch(x, kernel_size, stride, padding, dilation, False)


@fk.target(**SPEC)
def max_pool1d_bug(x, kernel_size, stride, padding, dilation):
    return launch(x, kernel_size, stride, padding, dilation, True)
