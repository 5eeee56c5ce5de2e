"""Lets rounding take a cosine past 1. That is within every budget, but `acos` makes NaN of it."""

import fuzzkern as fk

GATE = "PRP-01"
ROWS = fk.tensor("M N", range=(-100, 100))


def cosine(x, y):
    return (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1)).clamp(min=1e-8)


@fk.target(
    reference=lambda x, y: cosine(x, y).clamp(-1, 1),
    ensures=lambda out: out.abs() <= 1,
    inputs={"x": ROWS, "y": ROWS},
    dims={"M": (1, 64), "N": (1, 256)},
    dtypes=["float32"],
)
def cosine_above_one(x, y):
    return cosine(x, y)
