"""A row sum taken strictly from left to right, the least accurate order."""

import numpy as np
import torch

import fuzzkern as fk


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (0, 16), "N": (1, 8192)},
    nominal={"M": 8, "N": 256},
)
def sum_left_to_right(x):
    # torch has no such sum: its cumsum accumulates in float64 on a CPU and in a tree on a GPU.
    with np.errstate(all="ignore"):
        running = np.add.accumulate(x.detach().float().cpu().numpy(), axis=-1)
    return torch.tensor(running[:, -1].tolist(), dtype=x.dtype, device=x.device)
