"""A prefix sum by doubling inside each block, plus the scanned totals of the blocks before."""

import torch.nn.functional as F

import fuzzkern as fk


def reference(x):
    return x.cumsum(-1)


def scan(x):
    step = 1
    while step < x.shape[-1]:
        x = x + F.pad(x[..., :-step], (step, 0))
        step *= 2
    return x


@fk.target(
    reference=reference,
    inputs={"x": fk.tensor("M N")},
    dims={"M": (1, 8), "N": (1, 2048)},
    grad=["x"],
    nominal={"M": 4, "N": 256},
)
def cumsum_blocked(x):
    n = x.shape[-1]
    local = scan(F.pad(x.float(), (0, -n % 32)).unflatten(-1, (-1, 32)))
    carry = F.pad(scan(local[..., -1]), (1, 0))[:, :-1]
    return (local + carry[..., None]).flatten(1)[:, :n].to(x.dtype)
