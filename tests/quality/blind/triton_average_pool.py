"""Average pooling summed last tap first, with a backward that gathers instead of scattering."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 1024


def reference(x, window, stride):
    return x.unfold(-1, window, stride).mean(-1)


@triton.jit
def window_mean(
    in_ptr, out_ptr, n_in, n_out, window, stride, BACKWARD: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    # The same sum in sixteenths, for where the plain one overflows.
    spare = tl.zeros([BLOCK], tl.float32)
    for step in range(window):
        tap = window - 1 - step
        if BACKWARD:
            source = (at - tap) // stride
            mask = (at >= tap) & ((at - tap) % stride == 0) & (source < n_in)
        else:
            source = at * stride + tap
            mask = at < n_out
        term = tl.load(in_ptr + row * n_in + source, mask, 0.0).to(tl.float32)
        total += term
        spare += term * 0.0625
    count = tl.zeros([BLOCK], tl.float32) + window
    fits = tl.abs(total) < float("inf")
    mean = tl.where(fits, tl.div_rn(total, count), tl.div_rn(spare, count) * 16)
    tl.store(out_ptr + row * n_out + at, mean, at < n_out)


def launch(x, n_out, window, stride, backward):
    rows, n_in = x.shape
    out, grid = x.new_empty(rows, n_out), (rows, triton.cdiv(n_out, BLOCK))
    window_mean[grid](x.contiguous(), out, n_in, n_out, window, stride, backward, BLOCK)
    return out


class AveragePool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, window, stride):
        ctx.sizes = x.shape[-1], window, stride
        return launch(x, (x.shape[-1] - window) // stride + 1, window, stride, False)

    @staticmethod
    def backward(ctx, grad):
        return launch(grad, *ctx.sizes, True), None, None


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("C L"), "window": fk.number(1, 8), "stride": fk.number(1, 4)},
    dims={"C": (1, 4), "L": (8, 2048)},
    grad=["x"],
    nominal={"C": 2, "L": 128},
)
def triton_average_pool(x, window, stride):
    return AveragePool.apply(x, window, stride)
