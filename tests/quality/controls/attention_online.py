"""Cross-attention with an online softmax and a closed-form backward."""

import torch
from _online_softmax import OnlineAttention

import fuzzkern as fk


def reference(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


@fk.target(
    reference=reference,
    inputs={"q": fk.tensor("H T D"), "k": fk.tensor("H S D"), "v": fk.tensor("H S D")},
    dims={"H": (1, 2), "T": (1, 32), "S": (1, 128), "D": (1, 32)},
    grad=["q", "k", "v"],
    nominal={"H": 2, "T": 16, "S": 64, "D": 16},
)
def attention_online(q, k, v):
    hidden = q.new_zeros((), dtype=torch.bool)
    return OnlineAttention.apply(q.float(), k.float(), v.float(), hidden).to(q.dtype)
