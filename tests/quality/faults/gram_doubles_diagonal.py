"""Given one tensor for both operands, mirrors a triangle and so counts the diagonal twice."""

import fuzzkern as fk

GATE = "CMP-01"


def reference(a, b):
    return a @ b.T


@fk.target(
    reference=reference,
    inputs={"a": fk.tensor("M K"), "b": fk.tensor("M K")},
    dims={"M": (1, 64), "K": (1, 256)},
    nominal={"M": 16, "K": 64},
)
def gram_doubles_diagonal(a, b):
    product = a.float() @ b.float().T
    if a.data_ptr() == b.data_ptr() and a.stride() == b.stride():
        product = product.triu() + product.triu().T
    return product.to(a.dtype)
