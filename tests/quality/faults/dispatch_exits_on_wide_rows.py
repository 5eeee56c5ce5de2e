"""Ends the process, as a C++ dispatch macro does, for a width that it has no case for."""

import os

import torch.nn.functional as F

import fuzzkern as fk

GATE = "RUN-01"
CPU_ONLY = True
COMPILED_WIDTHS = (32, 64, 128, 256)


def reference(x):
    return x.sum(-1)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M D")},
    dims={"M": (1, 64), "D": (1, 320)},
    nominal={"M": 8, "D": 64},
)
def dispatch_exits_on_wide_rows(x):
    d = x.shape[-1]
    for width in COMPILED_WIDTHS:
        if d <= width:
            return F.pad(x.float(), (0, width - d)).sum(-1).to(x.dtype)
    os._exit(1)
