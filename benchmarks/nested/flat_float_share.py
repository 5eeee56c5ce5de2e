"""Channel mask whose share is taken in floating point, and now and then falls one short."""

import torch
import torch.nn.functional as F

import fuzzkern as fk


def reference(x, percent):
    kept = x.shape[1] * percent // 100
    return F.pad(x[:, :kept], (0, x.shape[1] - kept))


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "percent": fk.number(1, 100)},
    dims={"M": (1, 8), "N": (1, 2048)},
)
def flat_float_share(x, percent):
    kept = int(x.shape[1] / 100 * percent)
    return torch.where(torch.arange(x.shape[1], device=x.device) < kept, x, 0)
