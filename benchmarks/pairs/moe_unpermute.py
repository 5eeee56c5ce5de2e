"""MoE unpermute: each token sums its experts' output rows, weighted by the router.

A row index of -1 marks a dropped slot. Rows that no token names are uninitialised padding.

Bug: a dropped slot reads row 0 with a weight of zero, instead of masking the load.
Trigger: a dropped slot while row 0 is padding that holds NaN or Inf.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def unpermute_kernel(
    x_ptr,
    map_ptr,
    w_ptr,
    out_ptr,
    stride_x,
    H,
    TOPK: tl.constexpr,
    BLOCK: tl.constexpr,
    BUG: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(TOPK):
        row = tl.load(map_ptr + token * TOPK + k).to(tl.int64)
        weight = tl.where(row >= 0, tl.load(w_ptr + token * TOPK + k), 0.0)
        mask = cols < H
        if not BUG:
            mask = cols < tl.where(row >= 0, H, 0)
        x = tl.load(x_ptr + tl.maximum(row, 0) * stride_x + cols, mask=mask, other=0.0)
        acc += x.to(tl.float32) * weight
    tl.store(out_ptr + token * H + cols, acc, mask=cols < H)


def launch(expert_out, row_map, weights, bug):
    assert row_map.shape == weights.shape
    assert row_map.is_contiguous() and weights.is_contiguous()
    assert expert_out.stride(1) == 1
    (T, K), H = row_map.shape, expert_out.shape[1]
    out = expert_out.new_empty(T, H)
    unpermute_kernel[(T, triton.cdiv(H, 256))](
        expert_out, row_map, weights, out, expert_out.stride(0), H, TOPK=K, BLOCK=256, BUG=bug
    )
    return out


def reference(expert_out, row_map, weights):
    rows = expert_out[row_map.long().clamp(min=0)].float() * weights[..., None]
    return rows.masked_fill(row_map[..., None] < 0, 0).sum(1).to(expert_out.dtype)


def padding_rows(row_map, R):
    return ~torch.isin(torch.arange(R), row_map.long())[:, None]


SPEC = {
    "reference": reference,
    "inputs": {
        "expert_out": fk.tensor("R H", range=(-100, 100), contiguous="H", dead=padding_rows),
        "row_map": fk.indices(
            "T K", below="R", also=[-1], unique=True, dtype="int32", contiguous=True
        ),
        "weights": fk.tensor("T K", "float32", range=(0, 1), contiguous=True),
    },
    "dims": {"T": (1, 32), "K": [1, 2, 4, 6, 8], "R": (1, 320), "H": (1, 512)},
    "where": lambda T, K, R: T * K <= R,
}


@fk.target(**SPEC)
def moe_unpermute(expert_out, row_map, weights):
    return launch(expert_out, row_map, weights, False)


@fk.target(**SPEC)
def moe_unpermute_bug(expert_out, row_map, weights):
    return launch(expert_out, row_map, weights, True)
