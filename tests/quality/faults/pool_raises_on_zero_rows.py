"""Reshapes with -1, which is ambiguous for an empty batch."""

import fuzzkern as fk

GATE = "RUN-01"


def reference(x):
    return x.sum((1, 2))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("B H W")},
    dims={"B": (0, 32), "H": (1, 32), "W": (1, 32)},
    nominal={"B": 8, "H": 16, "W": 16},
)
def pool_raises_on_zero_rows(x):
    return x.float().reshape(len(x), -1).sum(-1).to(x.dtype)
