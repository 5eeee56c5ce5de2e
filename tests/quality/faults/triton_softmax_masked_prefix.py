"""An online softmax takes -inf minus -inf when a row's whole first tile is masked."""

import triton
import triton.language as tl

import fuzzkern as fk

GATE = "EXC-01"


def reference(x):
    return x.softmax(-1)


@triton.jit
def softmax(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    base = tl.program_id(0).to(tl.int64) * n
    peak = tl.full([], float("-inf"), tl.float32)
    total = tl.full([], 0.0, tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + base + cols, cols < n, float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + base + cols, cols < n, 0.0).to(tl.float32)
        tl.store(out_ptr + base + cols, tl.exp(x - peak) / total, cols < n)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 4), "N": (1, 2048)},
    nominal={"M": 2, "N": 512},
)
def triton_softmax_masked_prefix(x):
    out = x.new_empty(x.shape)
    softmax[(len(x),)](x.contiguous(), out, x.shape[1], BLOCK=256)
    return out
