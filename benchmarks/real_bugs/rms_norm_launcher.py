"""The launcher of Liger-Kernel's RMSNorm, one level below `LigerRMSNormFunction`.

The autograd function makes its inputs contiguous, so through it a large offset takes a tensor of
that many elements, and no such case fits in memory. The launcher passes the row stride on.
"""

from liger_kernel.ops.rms_norm import rms_norm_forward
from torch import Tensor

import fuzzkern as fk


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@fk.target(
    reference=reference,
    inputs={
        "x": fk.tensor("M N"),
        "weight": fk.tensor("N", contiguous=True),
        "eps": fk.choice(1e-6, 1e-5),
    },
    dims={"M": (1, 2**20), "N": (1, 2**16)},
    nominal={"M": 4},
    precision="dtype",
)
def rms_norm_launcher(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm's forward pass, on rows that are contiguous and any distance apart."""
    rows = x if x.stride(1) == 1 else x.contiguous()
    return rms_norm_forward(rows, weight, eps, 0.0, "llama", None)[0]
