"""Takes `exp` of a large argument, which overflows although the result is small."""

import torch.nn.functional as F

import fuzzkern as fk

GATE = "EXC-01"


def reference(x):
    return F.softplus(x)


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 64), "N": (1, 1024)},
    nominal={"M": 8, "N": 256},
)
def softplus_mints_infinity(x):
    return x.float().exp().log1p().to(x.dtype)
