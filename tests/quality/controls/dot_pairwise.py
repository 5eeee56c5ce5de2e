"""Row-wise dot products, summed as a binary tree."""

import torch.nn.functional as F

import fuzzkern as fk


def reference(x, y):
    return (x * y).sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "y": fk.tensor("M N")},
    dims={"M": (1, 16), "N": (1, 4096)},
    grad=["x", "y"],
    nominal={"M": 8, "N": 256},
)
def dot_pairwise(x, y):
    terms = x.float() * y.float()
    while terms.shape[-1] > 1:
        left, right = F.pad(terms, (0, terms.shape[-1] % 2)).chunk(2, -1)
        terms = left + right
    return terms.squeeze(-1).to(x.dtype)
