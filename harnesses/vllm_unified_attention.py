"""vLLM's paged attention in Triton: prefill, decode and split-KV decode.

The contract is that of vLLM's Triton attention back end. Its key and value caches are two halves
of one buffer, and it pads a row of the block table to a multiple of 128 tokens, which the kernel
needs: it reads a whole tile of that row without a mask.
"""

import functools
from typing import Any

import torch
import triton
from _vllm import VALUES, source
from torch import Tensor

import fuzzkern as fk

unified_attention = source.load(
    "vllm.v1.attention.ops.triton_unified_attention", "unified_attention"
)
ref_paged_attn = source.load(
    "tests.kernels.attention.test_triton_unified_attention", "ref_paged_attn"
)
# As in the back end: a batch with fewer programs than this splits each sequence into segments.
FEWEST_PROGRAMS, SEGMENTS = 128, 16


@functools.wraps(ref_paged_attn)
def reference(query: Tensor, kv_lens: Tensor, **inputs: Any) -> Tensor:
    with torch.device(query.device):  # Its test sets the default device.
        return ref_paged_attn(query, kv_lens=kv_lens.tolist(), **inputs)


def unused(
    block_tables: Tensor,
    query_lens: list[int],
    kv_lens: Tensor,
    sliding_window: int | None,
    P: int,
    S: int,
) -> Tensor:
    """The cache's slots that no query may see: past a sequence's end, or before its window."""
    slots = (block_tables[..., None] * S + torch.arange(S)).flatten(1)
    token = torch.arange(slots.shape[1])
    first = kv_lens - torch.tensor(query_lens) - (sliding_window or len(token)) + 1
    used = slots[(token >= first[:, None]) & (token < kv_lens[:, None])]
    return ~torch.isin(torch.arange(P * S), used).view(P, S, 1, 1)


@fk.target(
    reference=reference, dtypes=["bfloat16", "float16"], where=lambda T, L, S: T <= 8 * L * S,
    inputs={
        "query": fk.tensor("T H*G D", range=VALUES, contiguous="D", align=16),
        "key_cache": fk.tensor("P S H D", range=VALUES, contiguous="D", align=16, dead=unused),
        "value_cache": fk.tensor("P S H D", range=VALUES, strides_of="key_cache", dead=unused),
        "block_tables": fk.indices("B 8*L", below="P", dtype="int32", contiguous=True),
        "cu_seqlens_q": fk.offsets("T", segments="B"), "scale": fk.derived(lambda D: D**-0.5),
        "query_lens": fk.derived(lambda cu_seqlens_q: cu_seqlens_q.diff().tolist()),
        "kv_lens": fk.lengths("B", low=lambda query_lens: query_lens, high="8*L*S"),
        "sliding_window": fk.choice(None, 24), "soft_cap": fk.choice(None, 50.0),
    },
    dims={"B": (1, 16), "T": (1, 512), "H": [2], "G": [1, 5], "D": [80, 128], "S": [16, 48],
          "L": (1, 8), "P": (1, 512)}, nominal={"B": 3, "T": 12, "L": 1, "P": 32, "S": 16},
)  # fmt: skip
def vllm_unified_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    cu_seqlens_q: Tensor,
    query_lens: list[int],
    kv_lens: Tensor,
    scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
) -> Tensor:
    """vLLM's unified_attention, with a cache of the working dtype."""
    out = query.new_empty(query.shape)
    segments = (*query.shape[:2], SEGMENTS)
    scratch = functools.partial(query.new_empty, dtype=torch.float32)
    unified_attention(
        q=query,
        k=key_cache,
        v=value_cache,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max(query_lens),
        seqused_k=kv_lens,
        max_seqlen_k=int(kv_lens.max()),
        softmax_scale=scale,
        causal=True,
        window_size=(sliding_window - 1, 0) if sliding_window else (-1, -1),
        block_table=block_tables,
        softcap=soft_cap or 0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        seq_threshold_3D=FEWEST_PROGRAMS // key_cache.shape[2],
        num_par_softmax_segments=SEGMENTS,
        softmax_segm_output=scratch((*segments, triton.next_power_of_2(query.shape[2]))),
        softmax_segm_max=scratch(segments),
        softmax_segm_expsum=scratch(segments),
    )
    return out
