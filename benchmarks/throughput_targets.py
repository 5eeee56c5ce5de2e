"""The targets of throughput.py: a small softmax in Triton and in torch, and glr_bwd at T = 256."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk
from fuzzkern import glr as kernels
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source


@triton.jit(do_not_specialize=["width"])
def softmax_kernel(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + offsets, mask=columns < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0), mask=columns < width)


SOFTMAX = {
    "reference": lambda x: x.softmax(-1),
    "inputs": {"x": fk.tensor("M N")},
    "dims": {"M": (1, 16), "N": (1, 256)},
    "nominal": {"M": 8, "N": 100},
}


@fk.target(**SOFTMAX)
def torch_softmax(x):
    return x.float().softmax(-1).to(x.dtype)


@fk.target(**SOFTMAX)
def softmax(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1], BLOCK=256)
    return y


def _glr_at_256_tokens():
    (bundled,) = load(Source("glr_bwd"))
    return fk.target(
        name="glr",
        reference=bundled.reference,
        fast_reference=bundled.fast_reference,
        witness=bundled.witness,
        inputs={name: bundled.inputs[name] for name in "qkvgbw"},
        upstream=bundled.domain.upstream,
        dims={"B": (1, 2), "T": [256], "H": (1, 2), "K": [64], "V": [64]},
        grad=list("qkvgbw"),
        out_dtype=bundled.out_dtype,
        precision=bundled.precision,
        waive=bundled.waive,
    )(kernels.gdn2)


glr = _glr_at_256_tokens()
