"""Peels elements off x to reach a 16-byte boundary, and forgets to advance y."""

import torch

import fuzzkern as fk

GATE = "LAY-01"


def reference(x, y):
    return x + y


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("N"), "y": fk.tensor("N")},
    dims={"N": (1, 4096)},
    nominal={"N": 256},
)
def add_misaligned_peel(x, y):
    x = x.contiguous()
    head = min(-x.data_ptr() % 16 // x.element_size(), len(x))
    return torch.cat([x[:head] + y[:head], x[head:] + y[: len(x) - head]])
