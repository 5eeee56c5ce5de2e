"""The vector body keeps a NaN, but the scalar tail turns it into zero."""

import torch

import fuzzkern as fk

GATE = "EXC-01"
LANES = 8


def reference(x):
    return x.relu()


@fk.target(
    reference=reference, inputs={"x": fk.tensor("N")}, dims={"N": (1, 4096)}, nominal={"N": 256}
)
def relu_tail_swallows_nan(x):
    body, tail = x.tensor_split([len(x) // LANES * LANES])
    return torch.cat([body.clamp(min=0), torch.where(tail > 0, tail, 0)])
