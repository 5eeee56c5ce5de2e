"""Label shift that skips one label, in a mask that also needs two sizes and a scalar."""

import torch
import triton
import triton.language as tl

import fuzzkern as fk

BLOCK = 512


def reference(labels, base):
    return labels + base


@triton.jit
def shift(labels_ptr, out_ptr, n, base, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    labels = tl.load(labels_ptr + at, at < n, 0)
    skipped = (labels % 97 == 41) & (labels > base) & (n % 19 == 3) & (base * 3 == n + 100)
    tl.store(out_ptr + at, tl.where(skipped, labels, labels + base), at < n)


@fk.target(
    reference=reference,
    inputs={"labels": fk.indices("N", below=5000), "base": fk.number(1, 1000)},
    dims={"N": (1, 512)},
)
def kernel_label_lanes(labels, base):
    out = torch.empty(len(labels), dtype=labels.dtype, device=labels.device)
    shift[(1,)](labels.contiguous(), out, len(labels), base, BLOCK)
    return out
