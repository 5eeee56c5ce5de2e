"""Mixture-of-experts router: softmax over the experts, the top k, and optional renormalisation.

Bug: a chosen expert is struck out by its score instead of its index, so experts that tie with it
are skipped.
Trigger: equal logits among a token's top k, as is common in half precision or with a fresh gate.
"""

import torch
import triton
import triton.language as tl

import fuzzkern as fk


@triton.jit
def router_kernel(
    Logits,
    Weights,
    Ids,
    stride_m,
    E,
    K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BUG: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK_E)
    ranks = tl.arange(0, BLOCK_K)
    logits = tl.load(Logits + token * stride_m + experts, mask=experts < E, other=float("-inf")).to(
        tl.float32
    )
    exps = tl.exp(logits - tl.max(logits, axis=0))
    probs = exps / tl.sum(exps, axis=0)
    weights = tl.zeros([BLOCK_K], dtype=tl.float32)
    ids = tl.zeros([BLOCK_K], dtype=tl.int32)
    for rank in tl.static_range(K):
        best = tl.max(logits, axis=0)
        chosen = tl.min(tl.where(logits == best, experts, BLOCK_E), axis=0)
        weight = tl.sum(tl.where(experts == chosen, probs, 0.0), axis=0)
        weights = tl.where(ranks == rank, weight, weights)
        ids = tl.where(ranks == rank, chosen, ids)
        if BUG:
            logits = tl.where(logits == best, float("-inf"), logits)
        else:
            logits = tl.where(experts == chosen, float("-inf"), logits)
    if RENORMALISE:
        weights = weights / tl.sum(weights, axis=0)
    tl.store(Weights + token * K + ranks, weights, mask=ranks < K)
    tl.store(Ids + token * K + ranks, ids, mask=ranks < K)


def launch(logits, k, renormalise, bug):
    M, E = logits.shape
    assert 1 <= k <= E
    logits = logits.contiguous()
    weights = logits.new_empty(M, k, dtype=torch.float32)
    ids = logits.new_empty(M, k, dtype=torch.int32)
    router_kernel[(M,)](
        logits,
        weights,
        ids,
        logits.stride(0),
        E,
        K=k,
        RENORMALISE=renormalise,
        BLOCK_E=triton.next_power_of_2(E),
        BLOCK_K=triton.next_power_of_2(k),
        BUG=bug,
    )
    return weights, ids


def reference(logits, k, renormalise):
    weights, ids = logits.float().softmax(-1).topk(k, dim=-1)
    if renormalise:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights, ids.int()


CONTRACT = {
    "reference": reference,
    "inputs": {
        "logits": fk.tensor("M E", range=(-30, 30)),
        "k": fk.choice(2, 1, 4, 6, 8),
        "renormalise": fk.choice(True, False),
    },
    "dims": {"M": (1, 32), "E": (2, 256)},
    "where": lambda k, E: k <= E,
}


@fk.target(**CONTRACT)
def topk_softmax_router(logits, k, renormalise):
    return launch(logits, k, renormalise, bug=False)


@fk.target(**CONTRACT)
def topk_softmax_router_bug(logits, k, renormalise):
    return launch(logits, k, renormalise, bug=True)
