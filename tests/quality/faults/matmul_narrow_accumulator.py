"""Accumulates slices of K in the output tensor, and so in the input's dtype."""

import fuzzkern as fk

GATE = "PRC-02"


def reference(a, b):
    return a @ b


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M K"), "b": fk.tensor("K N")},
    dims={"M": (1, 32), "K": (1, 1024), "N": (1, 32)},
    nominal={"M": 16, "K": 256, "N": 16},
)
def matmul_narrow_accumulator(a, b):
    out = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.float().split(32, 1), b.float().split(32, 0), strict=True):
        out = (out.float() + left @ right).to(a.dtype)
    return out
