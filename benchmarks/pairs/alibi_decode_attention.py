"""Single-token decode attention with ALiBi, over a padded KV cache with grouped query heads.

Bug: the ALiBi slope is indexed by the KV head instead of the query head.
Trigger: more than one query head for each KV head, and a sequence of two or more tokens.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def decode_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    slopes_ptr,
    lens_ptr,
    out_ptr,
    stride_qb,
    stride_qh,
    stride_kb,
    stride_ks,
    stride_kh,
    stride_vb,
    stride_vs,
    stride_vh,
    scale,
    H,
    group,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BUG: tl.constexpr,
):
    batch = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    kv_head = head // group
    length = tl.load(lens_ptr + batch)
    slope = tl.load(slopes_ptr + (kv_head if BUG else head))
    d = tl.arange(0, BLOCK_D)
    q = tl.load(q_ptr + batch * stride_qb + head * stride_qh + d, mask=d < D, other=0.0)
    q = q.to(tl.float32) * scale
    k_ptr += batch * stride_kb + kv_head * stride_kh
    v_ptr += batch * stride_vb + kv_head * stride_vh
    top = -float("inf")
    denom = 0.0
    acc = tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, length, BLOCK_S):
        pos = start + tl.arange(0, BLOCK_S).to(tl.int64)
        mask = (pos[:, None] < length) & (d[None, :] < D)
        k = tl.load(k_ptr + pos[:, None] * stride_ks + d[None, :], mask=mask, other=0.0)
        v = tl.load(v_ptr + pos[:, None] * stride_vs + d[None, :], mask=mask, other=0.0)
        score = tl.sum(k.to(tl.float32) * q[None, :], 1) + slope * (pos - length + 1).to(tl.float32)
        score = tl.where(pos < length, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 0))
        alpha = tl.exp(top - new_top)
        p = tl.exp(score - new_top)
        denom = denom * alpha + tl.sum(p, 0)
        acc = acc * alpha + tl.sum(p[:, None] * v.to(tl.float32), 0)
        top = new_top
    tl.store(out_ptr + (batch * H + head) * D + d, acc / denom, mask=d < D)


def launch(q, k_cache, v_cache, slopes, seq_lens, bug):
    B, H, D = q.shape
    kv_heads = k_cache.shape[2]
    assert H % kv_heads == 0 and k_cache.shape == v_cache.shape
    assert q.stride(-1) == k_cache.stride(-1) == v_cache.stride(-1) == 1
    out = q.new_empty(B, H, D)
    decode_kernel[(B, H)](
        q,
        k_cache,
        v_cache,
        slopes.contiguous(),
        seq_lens,
        out,
        *q.stride()[:2],
        *k_cache.stride()[:3],
        *v_cache.stride()[:3],
        D**-0.5,
        H,
        H // kv_heads,
        D=D,
        BLOCK_D=triton.next_power_of_2(D),
        BLOCK_S=64,
        BUG=bug,
    )
    return out


def reference(q, k_cache, v_cache, slopes, seq_lens):
    group = q.shape[1] // k_cache.shape[2]
    rows = []
    for b, length in enumerate(seq_lens.tolist()):
        k = k_cache[b, :length].float().repeat_interleave(group, 1)
        v = v_cache[b, :length].float().repeat_interleave(group, 1)
        scores = torch.einsum("hd,shd->hs", q[b].float(), k) * q.shape[-1] ** -0.5
        distance = torch.arange(length, device=q.device) - (length - 1)
        weights = (scores + slopes[:, None] * distance).softmax(-1)
        rows.append(torch.einsum("hs,shd->hd", weights, v))
    return torch.stack(rows).to(q.dtype)


def past_end(seq_lens, S):
    return (torch.arange(S) >= seq_lens[:, None])[:, :, None, None]


SPEC = {
    "reference": reference,
    "inputs": {
        "q": fk.tensor("B KV*G D", range=(-10, 10), contiguous="D"),
        "k_cache": fk.tensor("B S KV D", range=(-10, 10), contiguous="D", dead=past_end),
        "v_cache": fk.tensor("B S KV D", range=(-10, 10), contiguous="D", dead=past_end),
        "slopes": fk.tensor("KV*G", "float32", range=(0, 1)),
        "seq_lens": fk.lengths("B", low=1, high="S"),
    },
    "dims": {"B": (1, 3), "KV": (1, 4), "G": [1, 2, 4], "S": (1, 200), "D": [32, 64, 80, 128]},
}


@fk.target(**SPEC)
def alibi_decode_attention(q, k_cache, v_cache, slopes, seq_lens):
    return launch(q, k_cache, v_cache, slopes, seq_lens, False)


@fk.target(**SPEC)
def alibi_decode_attention_bug(q, k_cache, v_cache, slopes, seq_lens):
    return launch(q, k_cache, v_cache, slopes, seq_lens, True)
