"""Embedding bag: the sum or mean of each bag's rows of a table, with an optional padding index.

Bug: the mean divides by the bag's length, padding entries included.
Trigger: mode "mean", and a bag that holds both the padding index and a real one.
"""

import torch.nn.functional as F
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def bag_kernel(
    W,
    Indices,
    Offsets,
    Out,
    stride_w,
    D,
    padding_idx,
    MEAN: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BUG: tl.constexpr,
):
    bag = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    start = tl.load(Offsets + bag)
    end = tl.load(Offsets + bag + 1)
    acc = tl.zeros([BLOCK_D], dtype=tl.float32)
    seen = tl.zeros([BLOCK_L], dtype=tl.int32)
    for base in range(start, end, BLOCK_L):
        at = base + tl.arange(0, BLOCK_L)
        index = tl.load(Indices + at, mask=at < end, other=0).to(tl.int64)
        live = (at < end) & (index != padding_idx)
        mask = live[:, None] & (cols < D)[None, :]
        rows = tl.load(W + index[:, None] * stride_w + cols[None, :], mask=mask, other=0.0)
        acc += tl.sum(rows.to(tl.float32), axis=0)
        seen += live.to(tl.int32)
    if MEAN:
        count = tl.sum(seen, axis=0)
        if BUG:
            count = end - start
        acc = acc / tl.maximum(count, 1).to(tl.float32)
    tl.store(Out + bag * D + cols, acc, mask=cols < D)


def launch(weight, indices, offsets, mode, padding_idx, bug):
    assert mode in ("sum", "mean")
    assert weight.stride(1) == 1, "embedding rows must be contiguous"
    bags, D = offsets.numel() - 1, weight.shape[1]
    out = weight.new_empty(bags, D)
    block = min(128, triton.next_power_of_2(D))
    bag_kernel[(bags, triton.cdiv(D, block))](
        weight,
        indices.contiguous(),
        offsets.contiguous(),
        out,
        weight.stride(0),
        D,
        -1 if padding_idx is None else padding_idx,
        MEAN=mode == "mean",
        BLOCK_L=16,
        BLOCK_D=block,
        BUG=bug,
    )
    return out


def reference(weight, indices, offsets, mode, padding_idx):
    return F.embedding_bag(
        indices, weight, offsets, mode=mode, padding_idx=padding_idx, include_last_offset=True
    )


CONTRACT = {
    "reference": reference,
    "inputs": {
        "weight": fk.tensor("V D", contiguous="D"),
        "indices": fk.indices("T", below="V"),
        "offsets": fk.offsets("T", segments="B", dtype="int64"),
        "mode": fk.choice("mean", "sum"),
        "padding_idx": fk.choice(None, 0),
    },
    "dims": {"V": (1, 1000), "D": (1, 256), "T": (1, 256), "B": (1, 16)},
}


@fk.target(**CONTRACT)
def embedding_bag(weight, indices, offsets, mode, padding_idx):
    return launch(weight, indices, offsets, mode, padding_idx, bug=False)


@fk.target(**CONTRACT)
def embedding_bag_bug(weight, indices, offsets, mode, padding_idx):
    return launch(weight, indices, offsets, mode, padding_idx, bug=True)
