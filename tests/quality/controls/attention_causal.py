"""Causal self-attention with an online softmax and a closed-form backward."""

import math

import torch
from _online_softmax import OnlineAttention

import fuzzkern as fk


def future(q):
    position = torch.arange(len(q), device=q.device)
    return position[:, None] < position


def reference(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(future(q), -math.inf).softmax(-1) @ v


@fk.target(
    reference=reference,
    inputs={"q": fk.tensor("T D"), "k": fk.tensor("T D"), "v": fk.tensor("T D")},
    dims={"T": (1, 96), "D": (1, 32)},
    grad=["q", "k", "v"],
    nominal={"T": 64, "D": 16},
)
def attention_causal(q, k, v):
    # Masked blocks are not skipped: in the reference, a NaN in a later value reaches every row.
    return OnlineAttention.apply(q.float(), k.float(), v.float(), future(q)).to(q.dtype)
