"""A matrix product in four slices of K, added from the last to the first.

The operands are made contiguous: cuBLAS and MKL overflow int32 on strides past 2^31 elements.
"""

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
    slices = zip(a.float().contiguous().chunk(4, 1), b.float().contiguous().chunk(4), strict=True)
    return sum(reversed([left @ right for left, right in slices])).to(a.dtype)
