"""A matrix product in four slices of K, added from the last to the first."""

import fuzzkern as fk


def reference(a, b):
    return a @ b


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M K"), "b": fk.tensor("K N")},
    dims={"M": (1, 48), "K": (1, 512), "N": (1, 48)},
    grad=["a", "b"],
    nominal={"M": 16, "K": 128, "N": 16},
)
def matmul_split_k(a, b):
    slices = zip(a.float().chunk(4, 1), b.float().chunk(4, 0), strict=True)
    return sum(reversed([left @ right for left, right in slices])).to(a.dtype)
