"""Returns its internal tensor subclass instead of a plain tensor."""

import torch

import fuzzkern as fk

GATE = "RES-01"


class NonNegative(torch.Tensor):
    """Tells later kernels that they can skip their sign checks."""


def reference(x):
    return x.abs()


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def abs_leaks_tensor_subclass(x):
    return x.abs().as_subclass(NonNegative)
