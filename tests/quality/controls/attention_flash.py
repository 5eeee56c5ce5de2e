"""Causal attention whose backward pass computes the probabilities again."""

import torch.nn.functional as F
from _flash import FlashAttention

import fuzzkern as fk


@fk.target(
    reference=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    inputs={name: fk.tensor("H T D", range=(-1000, 1000)) for name in "qkv"},
    dims={"H": (1, 2), "T": (1, 80), "D": (1, 64)},
    grad=["q", "k", "v"],
    nominal={"H": 2, "T": 32, "D": 16},
)
def attention_flash(q, k, v):
    return FlashAttention.apply(q, k, v)
