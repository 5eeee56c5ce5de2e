"""Takes the smallest normal number for the smallest positive one, and so zeroes subnormals."""

import torch

import fuzzkern as fk

GATE = "EXC-02"


def reference(x):
    return x.relu()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def relu_threshold_at_tiny(x):
    return x.masked_fill(x.float() < torch.finfo(torch.float32).tiny, 0)
