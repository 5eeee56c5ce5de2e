"""A Triton softmax with a planted mistake, for a first look at a finding.

It passes the usual test, normal values at a round width. Lanes past the end of the row are loaded
as 0 instead of -inf, so they join the sum whenever the width is not a power of two.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def softmax_kernel(x: tl.tensor, y: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + offsets, mask=columns < width, other=0.0).to(tl.float32)  # The mistake.
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + offsets, weights / tl.sum(weights, 0), mask=columns < width)


@fk.target(
    reference=lambda x: x.softmax(-1),
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 256), "N": (1, 4096)},
)
def demo_softmax(x: torch.Tensor) -> torch.Tensor:
    """A deliberately faulty Triton softmax."""
    x = x.contiguous()
    y = torch.empty_like(x)
    rows, width = x.shape
    softmax_kernel[(rows,)](x, y, width, BLOCK=triton.next_power_of_2(width))
    return y
