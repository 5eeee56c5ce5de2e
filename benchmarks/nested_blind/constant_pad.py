"""Pad each row with a constant. Fault: the right padding stays zero.

Trigger: left == right, (left + N + right) % 64 == 0, M < left and value < -6.
Example: M=4, N=48, left=8, right=8, value=-7.0.
"""

import torch

import fuzzkern as fk

R = (-8, 8)


@fk.target(
    reference=lambda x, left, right, value: torch.nn.functional.pad(x, (left, right), value=value),
    inputs={
        "x": fk.tensor("M N", range=R),
        "left": fk.number(0, 31),
        "right": fk.number(0, 31),
        "value": fk.number(-8.0, 8.0),
    },
    dims={"M": (1, 64), "N": (1, 200)},
    dtypes=["float32"],
)
def constant_pad(x, left, right, value):
    M, N = x.shape
    y = x.new_zeros(M, left + N + right)
    y[:, :left] = value
    y[:, left : left + N] = x.contiguous()
    if left == right:
        if y.shape[1] % 64 == 0:
            if left > M:
                if value < -6:
                    return y
    y[:, left + N :] = value
    return y
