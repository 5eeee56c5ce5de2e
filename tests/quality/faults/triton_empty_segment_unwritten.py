"""Returns early for an empty packed sequence, without writing its zeros."""

from itertools import pairwise

import torch
import triton
import triton.language as tl

import fuzzkern as fk

GATE = "MEM-02"


def reference(x, offsets):
    return torch.stack([x[start:end].sum(0) for start, end in pairwise(offsets.tolist())])


@triton.jit
def segment_sum(x_ptr, offsets_ptr, out_ptr, d, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    segment = tl.program_id(0).to(tl.int64)
    first, end = tl.load(offsets_ptr + segment), tl.load(offsets_ptr + segment + 1)
    if first == end:
        return
    cols = tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for start in range(first, end, TOKENS):
        rows = start + tl.arange(0, TOKENS).to(tl.int64)[:, None]
        x = tl.load(x_ptr + rows * d + cols[None, :], (rows < end) & (cols[None, :] < d), 0.0)
        total += tl.sum(x.to(tl.float32), 0)
    tl.store(out_ptr + segment * d + cols, total, cols < d)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("T D"), "offsets": fk.offsets("T")},
    dims={"T": (1, 512), "D": (1, 64)},
    nominal={"T": 128, "D": 16},
)
def triton_empty_segment_unwritten(x, offsets):
    segments, d = len(offsets) - 1, x.shape[1]
    out, width = x.new_empty(segments, d), triton.next_power_of_2(d)
    segment_sum[(segments,)](x.contiguous(), offsets.contiguous(), out, d, TOKENS=64, WIDTH=width)
    return out
