"""Top-k gating that ranks the experts by counting who beats each, and never sorts."""

import torch

import fuzzkern as fk


def reference(logits, k):
    top, experts = logits.sort(dim=-1, descending=True, stable=True)
    return top[:, :k].softmax(-1), experts[:, :k]


def ranks(x):
    """NaN comes first, and the earlier of equals."""
    own, other = x[:, :, None], x[:, None, :]
    index = torch.arange(x.shape[-1], device=x.device)
    greater = (other > own) | (other.isnan() & ~own.isnan())
    equal = (other == own) | (other.isnan() & own.isnan())
    return (greater | (equal & (index < index[:, None]))).sum(-1)


@fk.target(
    reference=reference,
    inputs={"logits": fk.tensor("M E"), "k": fk.choice(2, 1, 4)},
    dims={"M": (1, 32), "E": (4, 64)},
    grad=["logits"],
    nominal={"M": 16, "E": 16},
)
def top_k_gating_by_rank(logits, k):
    x = logits.float()
    places = torch.arange(k, device=x.device)[:, None]
    experts = (ranks(x)[:, None, :] == places).int().argmax(-1)
    top = x.gather(-1, experts)
    weights = (top - top[:, :1].detach()).exp()
    return (weights * weights.sum(-1, keepdim=True).reciprocal()).to(logits.dtype), experts
