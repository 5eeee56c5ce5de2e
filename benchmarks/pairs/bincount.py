"""Counts the tokens routed to each expert with integer atomics. An id of -1 is padding.

Bug: the grid is capped at 16 programs, but each handles only its first block.
Trigger: more than 16 x 256 = 4,096 ids; the rest go uncounted.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def bincount_kernel(IDS, COUNTS, N, num_bins, BLOCK: tl.constexpr, BUG: tl.constexpr):
    begin = tl.program_id(0) * BLOCK
    end = tl.minimum(begin + BLOCK, N) if BUG else N
    for start in range(begin, end, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        ids = tl.load(IDS + offsets, mask=offsets < N, other=-1)
        ones = tl.full((BLOCK,), 1, tl.int32)
        tl.atomic_add(COUNTS + ids, ones, mask=(ids >= 0) & (ids < num_bins), sem="relaxed")


def launch(ids, num_bins, bug):
    assert ids.ndim == 1 and ids.is_contiguous()
    assert ids.dtype in (torch.int32, torch.int64)
    counts = torch.zeros(num_bins, dtype=torch.int32, device=ids.device)
    if ids.numel():
        grid = (min(triton.cdiv(ids.numel(), 256), 16),)
        bincount_kernel[grid](ids, counts, ids.numel(), num_bins, BLOCK=256, BUG=bug)
    return counts.long()


def reference(ids, num_bins):
    return torch.bincount(ids[ids >= 0], minlength=num_bins)


SPEC = {
    "reference": reference,
    "inputs": {
        "ids": fk.indices("N", below="E", also=[-1], dtype="int32", contiguous=True),
        "num_bins": fk.derived(lambda E: E),
    },
    "dims": {"N": (0, 8192), "E": (1, 256)},
}


@fk.target(**SPEC)
def bincount(ids, num_bins):
    return launch(ids, num_bins, bug=False)


@fk.target(**SPEC)
def bincount_bug(ids, num_bins):
    return launch(ids, num_bins, bug=True)
