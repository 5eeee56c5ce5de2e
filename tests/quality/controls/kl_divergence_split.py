"""KL divergence as cross entropy minus entropy, each summed on its own."""

import torch

import fuzzkern as fk


def reference(log_q, p):
    return (torch.xlogy(p, p) - p * log_q).sum(-1)


@fk.target(
    reference=reference,
    inputs={"log_q": fk.tensor("M V"), "p": fk.tensor("M V", range=(0, 1), finite=True)},
    dims={"M": (1, 16), "V": (1, 2048)},
    grad=["log_q"],
    nominal={"M": 8, "V": 256},
)
def kl_divergence_split(log_q, p):
    p = p.float()
    entropy = -(p * p.masked_fill(p == 0, 1).log()).sum(-1)
    cross_entropy = -(p * log_q.float()).sum(-1)
    return (cross_entropy - entropy).to(log_q.dtype)
