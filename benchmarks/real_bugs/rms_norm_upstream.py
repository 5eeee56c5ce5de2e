"""Liger-Kernel's RMSNorm as a drop-in for torch's, so that nothing is declared as overwritten."""

from liger_kernel.transformers.functional import liger_rms_norm
from torch import Tensor

import fuzzkern as fk


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


drop_in = fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N"), "weight": fk.tensor("N"), "eps": fk.choice(1e-6, 1e-5)},
    dims={"M": (1, 2**20), "N": (1, 2**16)},
    nominal={"M": 4},
    grad=["x", "weight"],
    precision="dtype",
)


@drop_in
def default(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm with the library's defaults."""
    return liger_rms_norm(x, weight, eps)


@drop_in
def out_of_place(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm with `in_place=False`."""
    return liger_rms_norm(x, weight, eps, in_place=False)
